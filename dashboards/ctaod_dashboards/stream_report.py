"""The tables of a study on streams, in the order of its report."""

from collections.abc import Iterator, Mapping
from typing import Any

from ctaod_dashboards.records import Summary, stream_names, trials_on
from ctaod_dashboards.stream_tables import (
    COST_HEADER,
    ablation_table,
    conditions,
    costs,
    domains_table,
    row_label,
    row_setting,
)
from ctaod_dashboards.tables import Section, Table, domain_table, percent
from ctaod_dashboards.tradeoff import Setting, group_settings, pareto_front


def stream_sections(summary: Summary) -> Iterator[Section]:
    for stream in sorted(summary["streams"], key=lambda stream: stream["role"] == "reported"):
        if settings := group_settings(trials_on(summary, [stream["name"]])):
            yield _stream_section(stream, settings, summary)
    if summary["job"] == "sweep_skip":
        role = searched_role(summary)
        if front := pareto_front(group_settings(trials_on(summary, stream_names(summary, role)))):
            rows = [[setting.label, percent(setting.mean("mAP")), *costs(setting)] for setting in front]
            title = f"Pareto front of mAP and FPS, on the {role} streams"
            yield Section(title, "", [Table(["Setting", "mAP", *COST_HEADER], rows)])


def searched_role(summary: Summary) -> str:
    """The streams on which every setting runs."""
    runs_only_its_choice = summary["config"].get("report") == "chosen"
    return "validation" if runs_only_its_choice and stream_names(summary, "validation") else "reported"


def _stream_section(stream: Mapping[str, Any], settings: list[Setting], summary: Summary) -> Section:
    name, tables = stream["name"], []
    rows = summary.get("rows", []) if stream["role"] == "reported" else []
    if summary["job"] == "train_source":
        tables = [domain_table(settings[0].trials[0]["domains"])]
    elif not rows:
        tables = [domains_table(stream, {setting.label: setting for setting in settings})]
    elif summary["job"] == "sweep_adaptor":
        direct = next((setting for setting in settings if setting.method == "direct"), None)
        for title in dict.fromkeys(row["table"] for row in rows):
            own = ablation_table([row for row in rows if row["table"] == title], stream, summary, direct)
            tables += [own._replace(title=title)] * bool(own.rows)
    elif done := {row_label(row, name): row for row in rows if name in row["streams"]}:
        chosen = {label: row_setting(row, name, summary) for label, row in done.items()}
        gains = {label: row["streams"][name]["gain"] for label, row in done.items()}
        tables = [domains_table(stream, chosen, gains)]
    return Section(
        f"{'Stream' if stream['role'] == 'reported' else 'Validation stream'} {name}",
        conditions(stream, [trial for setting in settings for trial in setting.trials]),
        tables,
        [
            f"No result for {row['name']}: {row['refused'].get(name, 'its trials failed or were pruned')}."
            for row in rows
            if name not in row["streams"]
        ],
        is_validation=stream["role"] == "validation",
    )
