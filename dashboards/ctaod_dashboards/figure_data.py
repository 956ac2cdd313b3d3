"""The numbers behind the paper's Figures 3, 4 and 5, as tables for plotting."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from ctaod_dashboards.tradeoff import Trial, setting_label

_METRICS = ("mAP", "mAP_without_clean", "fps", "peak_memory_mb", "forward_steps", "backward_steps")
_SIGNALS = ("image_loss", "gap_ratio", "rise_ratio")


def figure_tables(
    summary: Mapping[str, Any], steps_of: Callable[[str], pa.Table]
) -> Iterator[tuple[str, pa.Table]]:
    """Each file's name and table. Every text cell starts with a letter, a digit or an underscore."""
    finished = [trial for trial in summary["trials"] if trial["status"] == "finished"]
    if not finished:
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
        yield "timeline.csv", pa.concat_tables(_timeline(trial, steps_of(trial["id"])) for trial in skipping)


def _about(trial: Trial) -> dict[str, Any]:
    params = trial["params"]
    return {
        "stream": params["stream"],
        "setting": setting_label(params["method"], trial["varied"]),
        "seed": params["seed"],
    }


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
