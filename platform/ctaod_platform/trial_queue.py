"""The trials of several studies as one queue: those whose model is ready, and each shared one once."""

import time
from collections import deque
from collections.abc import Mapping, Sequence

from ctaod_platform.claims import BEAT_SECONDS, Claims
from ctaod_platform.console import note
from ctaod_platform.failures import KEEPS_DYING, Deaths
from ctaod_platform.stages.streams import Stream
from ctaod_platform.stages.trial_files import Result
from ctaod_platform.stages.trials import Trial, stored_result
from ctaod_platform.study import Study


class TrialQueue:
    def __init__(self, studies: Sequence[Study], failed: Mapping[str, str], claims: Claims) -> None:
        """`failed` gains the causes of failed stages, by a model's key or the statistics' name."""
        self._studies, self._failed, self._claims = deque(studies), failed, claims
        self._store = studies[0].plan.store
        self._waiting: dict[str, list[Study]] = {}  # for each trial that has been taken
        self._returned: deque[list[Trial]] = deque()
        self._elsewhere: list[list[Trial]] = []  # another job has claimed these
        self._looked_elsewhere = time.monotonic()
        self._deaths = Deaths()

    @property
    def total_images(self) -> int:
        return sum(each.plan.streams[name].images for each in self._studies for name in each.expected_streams)

    @property
    def finished_images(self) -> int:
        return sum(
            each.plan.streams[each.search.trials[trial].stream].images
            for each in self._studies
            for trial in each.search.results
        )

    def is_done(self) -> bool:
        has_more = [study.search.peek() for study in self._studies]  # every search moves on
        return not (any(has_more) or self._waiting)

    def can_start(self) -> bool:
        """Whether `take` has trials now."""
        if self._elsewhere and time.monotonic() - self._looked_elsewhere > BEAT_SECONDS:
            groups, self._elsewhere, self._looked_elsewhere = self._elsewhere, [], time.monotonic()
            for group in groups:
                self._claim(self.finish_stored(group))
        while not self._returned and (study := self._next_study()):
            family = study.search.take_family()
            new = [trial for trial in family if trial.id not in self._waiting]
            for trial in family:
                self._waiting.setdefault(trial.id, []).append(study)
            self._studies.rotate(-1)
            self._claim(new)
        return bool(self._returned)

    def take(self) -> tuple[list[Trial], Stream] | None:
        """Trials that start as one."""
        if not self.can_start():
            return None
        trials = self._returned.popleft()
        return trials, self._waiting[trials[0].id][0].plan.streams[trials[0].stream]

    def put_back(self, trials: list[Trial]) -> None:
        """Trials that have parted from those they were taken with."""
        if trials:
            self._returned.append(trials)

    def finish_stored(self, trials: Sequence[Trial]) -> list[Trial]:
        """Returns those that have no result yet."""
        unfinished = []
        for trial in trials:
            if result := stored_result(self._store, trial):
                self._finish(trial, result)
            else:
                unfinished.append(trial)
        return unfinished

    def fail_leader(self, trials: list[Trial], cause: str) -> None:
        """A failure is the leader's alone: the others may part from it before that."""
        self._finish(trials[0], {"error": cause})
        self.put_back(trials[1:])

    def retry(self, trials: list[Trial], images_reached: int, cause: str) -> None:
        """After their process has died."""
        if self._deaths.is_final(trials[0].id, images_reached):
            self.fail_leader(trials, cause or KEEPS_DYING)
        else:
            note(f"Trial {trials[0].id} lost its worker, and goes on from its last checkpoint")
            self.put_back(trials)

    def _next_study(self) -> Study | None:
        """One whose next trial has its model and statistics."""
        for study in self._studies:
            while trial := study.search.peek():
                cause = self._failed.get(trial.model.key) or self._failed.get(trial.statistics or "")
                if cause or trial.id in self._waiting:
                    study.search.take()
                    self._waiting.setdefault(trial.id, []).append(study)
                    if cause:
                        self._finish(trial, {"error": cause})
                elif trial.model.is_in(self._store) and (
                    not trial.statistics or self._store.exists(trial.statistics)
                ):
                    return study
                else:
                    break
        return None

    def _claim(self, trials: list[Trial]) -> None:
        if trials:
            is_ours = self._claims.take(trial.id for trial in trials)
            (self._returned if is_ours else self._elsewhere).append(trials)

    def _finish(self, trial: Trial, result: Result) -> None:
        if "error" in result:
            note(f"Trial {trial.id} failed: {result['error']}")
        self._claims.release([trial.id])
        for study in self._waiting.pop(trial.id):
            study.search.finish(trial.id, result)
