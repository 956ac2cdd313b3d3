"""A study's report as Markdown, from its stored summary."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ctaod_dashboards.stream_tables import (
    COST_HEADER,
    Summary,
    ablation_table,
    conditions,
    costs,
    domains_table,
    gain_text,
    row_label,
    row_setting,
)
from ctaod_dashboards.tables import domain_table, percent, table
from ctaod_dashboards.tradeoff import Trial, group_settings, pareto_front, setting_label, trial_label

SYNTHETIC_NOTE = "The data is synthetic: these scores say nothing about real images."
SELECTION_NOTES = {
    "held-out": "Settings and checkpoints were chosen on held-out source images, never on a target.",
    "validation": "Settings were chosen on validation streams that share no image with the reported.",
    "other-corruptions": "Settings were chosen on reported images, but under other corruptions.",
    "oracle": "Settings were chosen on reported data (oracle selection), so expect less on new data.",
}


def render_report(summary: Summary) -> str:
    """It ends with the answer, which is what stays on the screen."""
    parts = [f"# {summary['name']}", SYNTHETIC_NOTE * summary["synthetic"]]
    for stream in sorted(summary["streams"], key=lambda stream: stream["role"] == "reported"):
        parts += _stream_section(stream, summary)
    parts += troubles_section(summary["trials"])
    if summary["job"] == "sweep_skip":
        parts += _front(summary)
    if summary.get("recommended"):
        parts += ["## Recommended", recommendation(summary["recommended"], summary["job"])]
    if summary.get("recommended") or any(
        row["streams"] for row in summary.get("rows", ()) if row["name"] != "direct"
    ):
        parts.append(SELECTION_NOTES.get(summary["selection"], ""))
    elif "selection" in summary and summary["selection"] != "fixed":
        parts.append("Nothing could be chosen: every candidate failed or was pruned.")
    parts.append(f"The model: {summary['model']}" if "model" in summary else "")
    return "\n\n".join(filter(None, parts)) + "\n"


def headline(summary: Summary) -> tuple[dict[str, float], dict[str, str]]:
    """The recommendation, as metrics and tags."""
    choice = summary.get("recommended") or {}
    return (
        {f"recommended/{name}": choice[name] for name in ("mAP", "fps", "update_share") if choice},
        {f"recommended.{name}": str(value) for name, value in choice.get("varied", {}).items()},
    )


def troubles_section(trials: Sequence[Trial]) -> list[str]:
    lines = [line for trial in trials for line in _troubles(trial)]
    return ["## Trials that failed, collapsed or were pruned", "\n".join(lines)] if lines else []


def _stream_section(stream: Mapping[str, Any], summary: Summary) -> Iterator[str]:
    name = stream["name"]
    settings = group_settings([trial for trial in summary["trials"] if trial["params"]["stream"] == name])
    if not settings:
        return
    yield f"## {'Stream' if stream['role'] == 'reported' else 'Validation stream'} {name}"
    yield conditions(stream, [trial for setting in settings for trial in setting.trials])
    rows = summary.get("rows") if stream["role"] == "reported" else None
    if summary["job"] == "train_source":
        yield domain_table(settings[0].trials[0]["domains"])
    elif not rows:
        yield domains_table(stream, {setting.label: setting for setting in settings})
    elif summary["job"] == "sweep_adaptor":
        direct = next((setting for setting in settings if setting.method == "direct"), None)
        for title in dict.fromkeys(row["table"] for row in rows):
            yield f"### {title}"
            yield ablation_table([row for row in rows if row["table"] == title], stream, summary, direct)
    elif done := {row_label(row, name): row for row in rows if name in row["streams"]}:
        yield domains_table(
            stream,
            {label: row_setting(row, name, summary) for label, row in done.items()},
            {label: row["streams"][name]["gain"] for label, row in done.items()},
        )
    for row in rows or ():
        if name not in row["streams"]:
            cause = row["refused"].get(name, "its trials failed or were pruned")
            yield f"No result for {row['name']}: {cause}."


def _troubles(trial: Trial) -> Iterator[str]:
    label = trial_label(trial)
    if "error" in trial:
        yield f"- {label} failed: `{' '.join(trial['error'].replace('`', chr(39)).split())}`"
    for cause in filter(None, (trial.get("pruned"), *trial.get("warnings", ()))):
        yield f"- {label}: {cause}"


def _front(summary: Summary) -> list[str]:
    has_validation = any(stream["role"] == "validation" for stream in summary["streams"])
    role = "validation" if has_validation and summary["config"]["report"] == "chosen" else "reported"
    names = {stream["name"] for stream in summary["streams"] if stream["role"] == role}
    settings = group_settings([trial for trial in summary["trials"] if trial["params"]["stream"] in names])
    rows = [
        [setting.label, percent(setting.mean("mAP")), *costs(setting)] for setting in pareto_front(settings)
    ]
    return [
        f"## Pareto front of mAP and FPS, on the {role} streams",
        table(["Setting", "mAP", *COST_HEADER], rows),
    ]


def recommendation(choice: Mapping[str, Any], job: str) -> str:
    thresholds = {name: choice[name] for name in ("tau1", "tau2") if name in choice}
    cheapest = (
        "updates least of the align-skip settings" if job == "sweep_skip" else "trains least of the rows"
    )
    lines = [
        f"**{setting_label('', thresholds | choice['varied']).strip()}**: mAP {percent(choice['mAP'])} at "
        f"{choice['fps']:.1f} FPS, updating on {choice['update_share']:.0%} of batches.",
        f"It {cheapest} within {percent(choice['tolerance'])} points of their best.",
    ]
    if gain := choice.get("gain"):
        lines.append(
            f"Against Direct-Test, with its 95% paired bootstrap interval: {gain_text(gain)} points."
        )
        if gain["low"] <= 0:
            lines.append(
                "Adaptation does not clearly help here." if gain["high"] >= 0 else "Adaptation harms here."
            )
    return "\n".join(lines)
