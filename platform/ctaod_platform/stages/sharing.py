"""Running trials into the store. Those that differ only in tau1 and tau2 run as one while they decide alike.

Until then they compute the very same, so the leader's boxes, times and memory are the others' too.
"""

import time
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctaod_core.adaptation.schedules import Decision, wants_update
from ctaod_platform.stages.checkpoints import Checkpoint, checkpoint_file
from ctaod_platform.stages.measurement import Measurement
from ctaod_platform.stages.streams import Stream
from ctaod_platform.stages.trial_files import (
    predictions_file,
    predictions_table,
    pruned_file,
    result_file,
    steps_file,
)
from ctaod_platform.stages.trials import Trial, stored_result
from ctaod_platform.store import Store, if_stored, parquet_bytes


class News(NamedTuple):
    images: int  # from the stream's start
    parted: Sequence[str] = ()  # trials that must run again, as a group of their own


Report = Callable[[News], None]


def run_together(trials: Sequence[Trial], stream: Stream, store: Store, report: Report) -> None:
    """`trials` are one family's. Afterwards each has a stored result, or has been reported as parted."""
    if left := [
        trial for trial in trials if not stored_result(store, trial)
    ]:  # other jobs may share the store
        _Group(left, stream, store, report).run()


class _Group:
    def __init__(self, trials: Sequence[Trial], stream: Stream, store: Store, report: Report) -> None:
        self._leader, self._store, self._report = trials[0], store, report
        self._follow(trials[1:])
        resumed, self._images = None, 0
        if saved := if_stored(store.read, checkpoint_file(self._leader.id)):
            resumed = Checkpoint.from_bytes(saved)
            self._images = resumed.current.images + sum(domain["images"] for domain in resumed.domains)
            if parted := self._remove(self._would_have_parted(resumed.steps)):
                report(News(self._images, [trial.id for trial in parted]))
        self._measurement = Measurement(self._leader, stream, store, resumed)
        if self._followers:
            method: Any = self._measurement.method
            method.schedule.on_decision = self._compare
        self._saved = time.monotonic()

    def run(self) -> None:
        store, leader, measurement = self._store, self._leader, self._measurement
        for position, domain in measurement.run(self._after_batch):
            store.write_table(predictions_file(leader.id, position), predictions_table(domain.predictions))
        result, steps = measurement.result(), measurement.steps()
        encoded = parquet_bytes(steps)
        # The leader last: a process that dies in between leaves the others its checkpoint to go on from.
        for trial in (*self._followers, leader):
            shared = measurement.shared_steps if trial is leader else len(steps)
            own = {**result, "shared_steps": shared, "params": trial.params()}
            if "pruned" in result:
                store.write_json(pruned_file(trial.id), own)
            else:
                self._copy_predictions(trial)
                store.write(steps_file(trial.id), encoded)
                store.write_json(result_file(trial.id), own)
            store.delete(checkpoint_file(trial.id))

    def _after_batch(self, images: int) -> None:
        self._images += images
        if time.monotonic() - self._saved > self._leader.resources.checkpoint_seconds:
            self._store.write(checkpoint_file(self._leader.id), self._measurement.checkpoint().to_bytes())
            self._saved = time.monotonic()
        self._report(News(self._images))

    def _compare(self, decision: Decision) -> None:
        tau1, tau2 = self._thresholds
        differs = wants_update(tau1, tau2, decision.signals) != decision.update
        if not differs.any():
            return
        self._measurement.method.runtime.synchronize()
        with self._measurement.untimed():
            parted = self._remove(differs)
            # A checkpoint that is there already is from an earlier attempt, and as good.
            if not self._store.exists(name := checkpoint_file(parted[0].id)):
                self._copy_predictions(parted[0])
                checkpoint = self._measurement.checkpoint()
                self._store.write(name, checkpoint._replace(shared_steps=len(checkpoint.steps)).to_bytes())
            self._report(News(self._images, [trial.id for trial in parted]))

    def _would_have_parted(self, steps: pa.Table) -> NDArray[np.bool_]:
        if "gap_ratio" not in steps.column_names:
            return np.zeros(len(self._followers), bool)
        signals = {name: steps[name].to_numpy() for name in steps.column_names if name != "domain"}
        decisions = (wants_update(tau1, tau2, signals) for tau1, tau2 in self._thresholds.T)
        return np.array([(own != signals["updated"]).any() for own in decisions], np.bool_)

    def _follow(self, trials: Sequence[Trial]) -> None:
        self._followers = trials
        settings: list[Any] = [trial.settings for trial in trials]
        self._thresholds = np.array([[own.tau1 for own in settings], [own.tau2 for own in settings]], float)

    def _remove(self, differs: NDArray[np.bool_]) -> list[Trial]:
        parted = list(compress(self._followers, differs))
        self._follow(list(compress(self._followers, ~differs)))
        return parted

    def _copy_predictions(self, trial: Trial) -> None:
        for position in range(len(self._measurement.domains)) if trial is not self._leader else ():
            data = self._store.read(predictions_file(self._leader.id, position))
            self._store.write(predictions_file(trial.id, position), data)
