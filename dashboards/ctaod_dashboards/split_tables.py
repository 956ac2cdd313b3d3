"""The tables of a study on splits. A row's `scores` and `differences` are estimates over its seeds."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ctaod_core.metrics.miss_rate import SUBSET_NAMES
from ctaod_dashboards.stream_tables import gain_text
from ctaod_dashboards.tables import Table, percent
from ctaod_dashboards.tradeoff import setting_label

Split = Mapping[str, Any]
Row = Mapping[str, Any]
_SUBSETS = {f"miss_rate_{name}": name.capitalize() for name in SUBSET_NAMES}
_SIZES = {"AP_small": "Small", "AP_medium": "Medium", "AP_large": "Large", "mAP": "All", "AP50": "AP50"}


def estimate_text(estimate: Mapping[str, Any] | None, *, signed: bool = False) -> str:
    if estimate is None:
        return "" if signed else "undefined"
    mean = f"{round(100 * estimate['mean'], 1) + 0.0:{'+' * signed}.1f}"  # adding zero mends a negative one
    return mean if estimate["margin"] is None else f"{mean} ± {percent(estimate['margin'])}"


def label_of(row: Row) -> str:
    return setting_label(row["name"], row["varied"])


def _with_difference(row: Row, metric: str) -> str:
    difference = estimate_text(row["differences"].get(metric), signed=True)
    return estimate_text(row["scores"].get(metric)) + (f" ({difference})" if difference else "")


def map_table(split: Split) -> Table:
    targets = split["targets"] if len(split["targets"]) > 1 else []
    metrics = ["held_out_mAP", *(f"mAP/{name}" for name in targets), "mAP"]
    header = [
        "mAP",
        "Held out",
        *targets,
        "Mean" if targets else split["targets"][0],
        "Gain, by seeds",
        "by images",
    ]
    rows = [
        [
            label_of(row),
            *(estimate_text(row["scores"][metric]) for metric in metrics),
            estimate_text(row["differences"].get("mAP"), signed=True),
            gain_text(row["gain"]) if row["gain"] else "",
        ]
        for row in split["rows"]
    ]
    return Table(header, rows)


def target_tables(split: Split) -> Iterator[Table]:
    """For each target, the miss rates and AP by size, with the difference from the baseline in brackets."""
    for target in split["targets"]:
        for title, columns in (("Miss rate", _SUBSETS), ("AP", _SIZES)):
            rows = [
                [label_of(row), *(_with_difference(row, f"{name}/{target}") for name in columns)]
                for row in split["rows"]
            ]
            yield Table([f"{title} on {target}", *columns.values()], rows)


def costs_table(rows: Sequence[Row]) -> Table:
    def cells(scores: Mapping[str, Any]) -> list[str]:
        mean = {name: estimate["mean"] for name, estimate in scores.items()}
        training = (
            f"{mean['training_fps']:.1f} on {mean['training_workers']:g} x {mean['training_threads']:g}"
        )
        costs = [f"{mean['fps']:.1f}", f"{mean['peak_memory_mb']:.0f}", training]
        of = "" if "weight_spread" in mean else "image_"  # RAPT's weights, or else StableNet's
        if not mean.get(f"{of}decorrelation_before"):
            return [*costs, "", ""]
        cut = 1 - mean[f"{of}decorrelation_after"] / mean[f"{of}decorrelation_before"]
        return [*costs, f"{mean[f'{of}weight_spread']:.2f}", f"{cut:.0%}"]

    header = [
        "Cost",
        "FPS",
        "Peak MB",
        "Training FPS, on workers x threads",
        "Weight spread",
        "Decorrelation cut",
    ]
    return Table(header, [[label_of(row), *cells(row["scores"])] for row in rows])


def candidates_table(split: Split) -> Table:
    rows = [
        [
            setting_label(row["name"], each["varied"]),
            *(_with_difference(each, metric) for metric in ("held_out_mAP", "mAP", "miss_rate")),
        ]
        for row in split["rows"]
        for each in row["candidates"]
    ]
    return Table(["Every setting", "Held-out mAP", "Target mAP", "Miss rate, all"], rows)


def splits_table(splits: Sequence[Split], overall: Sequence[Row]) -> Table:
    """The paper's Table 1: a column for each split."""
    rows = [
        [
            each["name"],
            *(
                _with_difference(row, "mAP")
                for split in splits
                for row in split["rows"]
                if row["name"] == each["name"]
            ),
            _with_difference(each, "mAP"),
        ]
        for each in overall
    ]
    return Table(["mAP", *(split["name"] for split in splits), "Mean"], rows)
