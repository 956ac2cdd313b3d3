"""The report of a study on splits, as Markdown, from its stored summary."""

from collections.abc import Callable, Iterator

import pyarrow as pa

from ctaod_dashboards.report import SELECTION_NOTES, SYNTHETIC_NOTE, troubles_section
from ctaod_dashboards.split_tables import (
    Row,
    Split,
    candidates_table,
    costs_table,
    estimate_text,
    label_of,
    map_table,
    splits_table,
    target_tables,
)
from ctaod_dashboards.stream_tables import Summary
from ctaod_dashboards.tables import literal
from ctaod_dashboards.tradeoff import setting_label

_READING = (
    "Scores are in percent. ± is a 95% interval over the seeds, and a difference is from the first row, "
    "seed by seed. The gain by images has a 95% paired bootstrap interval over the targets' images, which "
    "holds for these seeds alone."
)
_MAIN_METRICS = ("mAP", "miss_rate", "fps", "peak_memory_mb")


def render_split_report(summary: Summary) -> str:
    """It ends with the answer, which is what stays on the screen."""
    parts: list[str | None] = [f"# {summary['name']}", SYNTHETIC_NOTE * summary["synthetic"], _READING]
    for split, stream in zip(summary["splits"], summary["streams"], strict=True):
        parts.append(f"## Split {split['name']}")
        if split["rows"]:
            parts += [_conditions(split, stream["sources"], summary), map_table(split), *target_tables(split)]
            parts += [costs_table(split["rows"]), candidates_table(split)]
        parts += [f"No result for {name}: its trials failed." for name in split["without_result"]]
    if len(summary["splits"]) > 1 and summary["overall"]:
        parts += ["## All splits", splits_table(summary["splits"], summary["overall"])]
    parts += [*troubles_section(summary["trials"]), "## Recommended", split_recommendations(summary)]
    return "\n\n".join(filter(None, parts)) + "\n"


def split_recommendations(summary: Summary) -> str:
    lines = [
        f"- {split['name']}: **{label_of(row)}**, mAP {estimate_text(row['scores']['mAP'])}."
        + _verdict(row, split)
        for split, row in _recommended(summary)
    ]
    return (
        "\n".join(lines) + f"\n\n{SELECTION_NOTES[summary['selection']]}" if lines else "Every trial failed."
    )


def split_headline(summary: Summary) -> tuple[dict[str, float], dict[str, str]]:
    """Each split's recommendation, as metrics and tags."""
    metrics: dict[str, float] = {}
    tags = {}
    for split, row in _recommended(summary):
        tags[f"recommended.{split['name']}"] = label_of(row)
        scores = {name: row["scores"][name]["mean"] for name in _MAIN_METRICS if name in row["scores"]}
        metrics |= {f"{split['name']}/{name}": value for name, value in scores.items()}
    return metrics, tags


def split_figures(summary: Summary, steps_of: Callable[[str], pa.Table]) -> Iterator[tuple[str, pa.Table]]:
    """A line for each metric of each trial. Every text cell starts with a word character."""
    lines = [
        {
            "split": trial["params"]["split"],
            "setting": setting_label(trial["params"]["objective"], trial["varied"]),
            "seed": trial["params"]["seed"],
            "metric": name,
            "value": float(value),
        }
        for trial in summary["trials"]
        for name, value in trial["metrics"].items()
    ]
    if lines:
        yield "scores.csv", pa.Table.from_pylist(lines)


def _recommended(summary: Summary) -> list[tuple[Split, Row]]:
    return [
        (split, row)
        for split in summary["splits"]
        for row in split["rows"]
        if row["name"] == split["recommended"]
    ]


def _verdict(row: Row, split: Split) -> str:
    if not (difference := row["differences"].get("mAP")):
        return ""
    against = f" Against {split['baseline']}: {estimate_text(difference, signed=True)} points"
    if difference["margin"] is None:
        return f"{against}, which one seed cannot tell from chance."
    if abs(difference["mean"]) <= difference["margin"]:
        return f"{against}: no clear help."
    return f"{against}: it {'helps' if difference['mean'] > 0 else 'harms'} on the targets."


def _conditions(split: Split, sources: str, summary: Summary) -> str:
    trials = [trial for trial in summary["trials"] if trial["id"] in split["rows"][0]["trials"]]
    run, miss_rate = trials[0]["run"], split["miss_rate"]
    scaled = f", heights times {miss_rate['height_scale']:g}" * (miss_rate["height_scale"] != 1)
    seeds = ", ".join(str(trial["params"]["seed"]) for trial in trials)
    return (
        f"Trained on {literal(sources)}. Seeds {seeds}; "
        f"{run['hardware']}, {run['precision']}. COCO mAP; miss rates of {literal(miss_rate['of'])} by the "
        f"{miss_rate['rules']} rules{scaled}."
    )
