"""The numbers behind the figures, unrounded and unthinned, for plotting them in other ways."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ctaod_dashboards.records import Records, Summary
from ctaod_dashboards.tradeoff import Trial, setting_of

_METRICS = ("mAP", "mAP_without_clean", "fps", "peak_memory_mb", "forward_steps", "backward_steps")
_SIGNALS = ("image_loss", "gap_ratio", "rise_ratio")


def figure_tables(summary: Summary, records: Records) -> Iterator[tuple[str, pa.Table]]:
    """Each file's name and table. Every text cell starts with a letter, a digit or an underscore."""
    finished = [trial for trial in summary["trials"] if trial["status"] == "finished"]
    if not finished:
        return
    if summary["kind"] == "splits":
        yield "scores.csv", _scores(finished)
        return
    varied = dict.fromkeys(name for trial in finished for name in trial["varied"])
    yield (
        "tradeoff.csv",
        pa.Table.from_pylist(
            [
                {
                    **_about(trial),
                    **{name: str(trial["varied"].get(name, "")) for name in varied},
                    **{name: trial["metrics"].get(name) for name in _METRICS},
                }
                for trial in finished
            ]
        ),
    )
    yield (
        "domains.csv",
        pa.Table.from_pylist(
            [
                {
                    **_about(trial),
                    "domain": own["name"],
                    **{name: own[name] for name in ("mAP", "forward_steps", "backward_steps")},
                }
                for trial in finished
                for own in trial["domains"]
            ]
        ),
    )
    if skipping := [trial for trial in finished if trial["params"]["method"] == "align-skip"]:
        yield "timeline.csv", pa.concat_tables(_timeline(trial, records.steps(trial)) for trial in skipping)


def _about(trial: Trial, place: str = "stream") -> dict[str, Any]:
    return {place: trial["params"][place], "setting": setting_of(trial), "seed": trial["params"]["seed"]}


def _scores(trials: Sequence[Trial]) -> pa.Table:
    return pa.Table.from_pylist(
        [
            {**_about(trial, "split"), "metric": name, "value": float(value)}
            for trial in trials
            for name, value in trial["metrics"].items()
        ]
    )


def _timeline(trial: Trial, steps: pa.Table) -> pa.Table:
    return pa.table(
        {
            **{name: pa.repeat(value, len(steps)) for name, value in _about(trial).items()},
            "batch": np.arange(len(steps)),
            "domain": steps["domain"],
            **{name: steps[name] for name in _SIGNALS},
            "updates": steps["updated"].to_numpy().cumsum().astype(int),
        }
    )
