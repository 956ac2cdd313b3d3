"""What a report reads of the store, besides a study's summary."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import pyarrow as pa

from ctaod_core.metrics.predictions import Predictions
from ctaod_dashboards.tradeoff import Setting, Trial, group_settings

Summary = Mapping[str, Any]


class Records(Protocol):
    def steps(self, trial: Trial) -> pa.Table:
        """A row for each batch."""

    def predictions(self, trial: Trial, position: int) -> Predictions:
        """On the domain at this position of its stream."""

    def samples(self, summary: Summary) -> Sequence[Mapping[str, Any]]:
        """An image of each reported domain, with its objects."""

    def gain(self, summary: Summary, trials: Sequence[Trial], others: Sequence[Trial]) -> dict[str, float]:
        """In mAP, of each trial over its counterpart on the same images: `mean`, `low` and `high`."""


def stream_names(summary: Summary, role: str) -> list[str]:
    return [stream["name"] for stream in summary["streams"] if stream["role"] == role]


def trials_on(summary: Summary, streams: Sequence[str]) -> list[Trial]:
    return [trial for trial in summary["trials"] if trial["params"]["stream"] in streams]


def settings_on(summary: Summary, streams: Sequence[str]) -> list[Setting]:
    """Only means over the same streams can be compared."""
    settings = group_settings(trials_on(summary, streams))
    return [each for each in settings if {trial["params"]["stream"] for trial in each.trials} == set(streams)]


def trials_by_id(summary: Summary, ids: Sequence[str]) -> list[Trial]:
    known = {trial["id"]: trial for trial in summary["trials"]}
    return [known[each] for each in ids]


def direct_counterparts(summary: Summary, trials: Sequence[Trial]) -> list[Trial]:
    """Direct-Test on each one's stream, seed and image size. Empty unless all of them have one."""

    def conditions(trial: Trial) -> tuple[Any, ...]:
        names = ("stream", "seed", "short_side", "long_side", "batch_size", "precision")
        return tuple(trial["params"][name] for name in names)

    direct = {
        conditions(trial): trial
        for trial in summary["trials"]
        if trial["params"]["method"] == "direct" and trial["status"] == "finished"
    }
    found = [direct[key] for key in map(conditions, trials) if key in direct]
    return found if len(found) == len(trials) else []
