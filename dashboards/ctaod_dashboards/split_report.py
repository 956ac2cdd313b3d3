"""The tables of a study on splits, in the order of its report."""

from collections.abc import Iterator

from ctaod_dashboards.records import Summary, trials_by_id
from ctaod_dashboards.split_tables import (
    Split,
    candidates_table,
    costs_table,
    map_table,
    splits_table,
    target_tables,
)
from ctaod_dashboards.tables import Section

_READING = (
    "Scores are in percent. ± is a 95% interval over the seeds, and a difference is from the first row, "
    "seed by seed. The gain by images has a 95% paired bootstrap interval over the targets' images, which "
    "holds for these seeds alone."
)


def split_sections(summary: Summary) -> Iterator[Section]:
    """None until the study has ended: its rows choose their settings then."""
    splits = summary.get("splits", [])
    for split, stream in zip(splits, summary["streams"], strict=False):
        about, tables = "", []
        if split["rows"]:
            about = _conditions(split, stream["sources"], summary) + f"\n{_READING}" * (split is splits[0])
            tables = [
                map_table(split),
                *target_tables(split),
                costs_table(split["rows"]),
                candidates_table(split),
            ]
        notes = [f"No result for {name}: its trials failed." for name in split["without_result"]]
        yield Section(f"Split {split['name']}", about, [each for each in tables if each.rows], notes)
    if len(splits) > 1 and summary["overall"]:
        yield Section("All splits", "", [splits_table(splits, summary["overall"])])


def _conditions(split: Split, sources: str, summary: Summary) -> str:
    trials = trials_by_id(summary, split["rows"][0]["trials"])
    run, miss_rate = trials[0]["run"], split["miss_rate"]
    scaled = f", heights times {miss_rate['height_scale']:g}" * (miss_rate["height_scale"] != 1)
    seeds = ", ".join(str(trial["params"]["seed"]) for trial in trials)
    return (
        f"Trained on {sources}. Seeds {seeds}; {run['hardware']}, {run['precision']}. "
        f"COCO mAP; miss rates of {miss_rate['of']} by the {miss_rate['rules']} rules{scaled}."
    )
