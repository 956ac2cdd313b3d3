"""Reading studies back from the store. It needs no PyTorch, no dataset and no cluster."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctaod_core.data.dataset import Dataset
from ctaod_core.errors import InputError
from ctaod_core.metrics.bootstrap import paired_gain_of
from ctaod_core.metrics.predictions import Predictions
from ctaod_dashboards.records import Summary
from ctaod_dashboards.tradeoff import Trial
from ctaod_platform.draws import draws_of
from ctaod_platform.stages.trial_files import read_predictions, result_file, steps_file
from ctaod_platform.store import Store, if_stored


def study_file(study_id: str, name: str) -> str:
    return f"studies/{study_id}/{name}"


def stored_studies(store: Store) -> list[dict[str, Any]]:
    """Each one's `id`, `name` and `job`; the one that was started last comes first."""
    names = [study_file(folder, "study.json") for folder in store.names_in("studies")]
    studies = filter(None, (if_stored(store.read_json, name) for name in names))
    return sorted(studies, key=lambda each: -each["started"])


def require_studies(store: Store) -> list[dict[str, Any]]:
    if not (known := stored_studies(store)):
        raise InputError(
            f"{store.uri()}: no job has run in this store yet; run one, or name another with --store"
        )
    return known


def read_summary(store: Store, study_id: str) -> dict[str, Any]:
    """With the results that have come in since a running study last wrote it."""
    summary: dict[str, Any] = store.read_json(study_file(study_id, "summary.json"))
    for trial in summary["trials"]:
        if trial["status"] == "planned" and (result := if_stored(store.read_json, result_file(trial["id"]))):
            trial |= {**result, "params": trial["params"], "status": "finished"}
    return summary


class StoreRecords:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._truth = functools.cache(lambda name: Dataset.from_table(store.read_table(name)))

    def steps(self, trial: Trial) -> pa.Table:
        return self._store.read_table(steps_file(trial["id"]))

    def predictions(self, trial: Trial, position: int) -> Predictions:
        return read_predictions(self._store, trial["id"], position)

    def samples(self, summary: Summary) -> Sequence[Mapping[str, Any]]:
        stored = if_stored(self._store.read_json, study_file(summary["id"], "samples.json"))
        return stored["samples"] if stored else []

    def gain(self, summary: Summary, trials: Sequence[Trial], others: Sequence[Trial]) -> dict[str, float]:
        metrics = {stream["name"]: stream["metric"] for stream in summary["streams"]}

        def draws(trial: Trial) -> NDArray[np.float64]:
            stream = trial["params"]["stream"]
            return draws_of(
                self._store, trial["id"], map(self._truth, summary["truth"][stream]), metrics[stream]
            )

        return paired_gain_of([*map(draws, trials)], [*map(draws, others)])._asdict()
