"""A study's tables: settings against the domains of one stream, or against streams."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from ctaod_dashboards.published import published
from ctaod_dashboards.records import Summary, trials_by_id
from ctaod_dashboards.tables import Table, percent
from ctaod_dashboards.tradeoff import Setting, Trial, setting_label

_METRICS = {"coco": "COCO mAP", "voc": "VOC AP50"}
COST_HEADER = ["Updates", "FPS", "Peak MB"]


def costs(setting: Setting) -> list[str]:
    return [
        f"{setting.mean('backward_steps'):.0f}/{setting.mean('forward_steps'):.0f}",
        f"{setting.mean('fps'):.1f}",
        f"{setting.mean('peak_memory_mb'):.0f}",
    ]


def conditions(stream: Mapping[str, Any], trials: Sequence[Trial]) -> str:
    """The line that stands above a table."""

    def values(section: str, key: str) -> str:
        return ", ".join(dict.fromkeys(str(trial[section][key]) for trial in trials))

    domains = len(trials[0]["domains"])
    weighting = f" Means are over the {domains} domains behind the columns."
    return (
        f"{_METRICS[stream['metric']]} in percent. {values('params', 'detector')}; "
        f"{stream['images']:,} {stream['data']} images; severity {stream['severity']}; "
        f"short side {values('params', 'short_side')}; "
        f"batch {values('params', 'batch_size')}; seeds {values('params', 'seed')}.\n"
        f"Run on {values('run', 'hardware')}; {values('run', 'precision')}; {values('run', 'step')}."
        + weighting
        * (domains != len(stream["domains"].split(",")))
    )


def gain_text(gain: Mapping[str, float] | None) -> str:
    return (
        "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * gain[key] for key in ("mean", "low", "high")))
        if gain
        else ""
    )


def domains_table(
    stream: Mapping[str, Any], settings: Mapping[str, Setting], gains: Mapping[str, Any] | None = None
) -> Table:
    """Updates are over batches. `gains` adds each setting's gain over Direct-Test, and its forward passes."""
    columns = stream["domains"].split(",")
    first = next(iter(settings.values())).trials[0]
    means = ["mAP", *{"mAP_without_clean"} & first["metrics"].keys()]
    extra = [] if gains is None else ["Gain (95%)", "Forward passes"]
    header = ["Setting", *columns, *("Mean", "Without clean")[: len(means)], *extra, *COST_HEADER]
    rows = []
    for label, setting in settings.items():
        scores = [
            setting.mean(key) if key in first["metrics"] else None
            for key in (*(f"mAP/{name}" for name in columns), *means)
        ]
        own = [] if gains is None else [gain_text(gains[label]), f"{setting.mean('forward_passes'):.0f}"]
        rows.append([label, *map(percent, scores), *own, *costs(setting)])
        if paper := published(stream, setting.trials[0]["params"]):
            shifted = [percent(fmean(paper.domains[:-1]))] if paper.domains and len(means) > 1 else []
            cells = [
                "  published",
                *([*map(percent, paper.domains)] or [""] * len(columns)),
                percent(paper.mean),
                *shifted,
            ]
            rows.append(cells + [""] * (len(header) - len(cells)))
    return Table(header, rows)


def row_label(row: Mapping[str, Any], stream: str) -> str:
    return setting_label(row["name"], row["streams"][stream]["chosen"])


def row_setting(row: Mapping[str, Any], stream: str, summary: Summary) -> Setting:
    trials = trials_by_id(summary, row["streams"][stream]["trials"])
    return Setting(trials[0]["params"]["method"], trials[0]["varied"], trials)


def ablation_table(
    rows: Sequence[Mapping[str, Any]], stream: Mapping[str, Any], summary: Summary, direct: Setting | None
) -> Table:
    """One stream's means, beside what each row trains."""
    lines = [("direct", direct, None)] if direct else []
    lines += [
        (
            row_label(row, stream["name"]),
            row_setting(row, stream["name"], summary),
            row["streams"][stream["name"]]["gain"],
        )
        for row in rows
        if stream["name"] in row["streams"]
    ]
    cells = []
    for label, setting, gain in lines:
        paper, has_clean = (
            published(stream, setting.trials[0]["params"]),
            "mAP_without_clean" in setting.trials[0]["metrics"],
        )
        cells.append(
            {
                "Setting": label,
                "Mean": percent(setting.mean("mAP")),
                "Published": percent(paper.mean) if paper else "",
                "Without clean": percent(setting.mean("mAP_without_clean")) if has_clean else "",
                "Gain (95%)": gain_text(gain),
                "Trained": f"{setting.mean('trained_parameters'):,.0f}",
                "% of backbone": percent(setting.mean("trained_share"), 2),
                **dict(zip(COST_HEADER, costs(setting), strict=True)),
            }
        )
    header = [name for name in cells[0] if any(line[name] for line in cells)] if cells else []
    return Table(header, [[line[name] for name in header] for line in cells])
