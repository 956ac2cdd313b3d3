"""The trials of several studies as one queue: those whose model is ready, and each shared one once."""

from collections import deque
from collections.abc import Mapping, Sequence

from ctaod_platform.console import note
from ctaod_platform.stages.streams import Stream
from ctaod_platform.stages.trial_files import Result
from ctaod_platform.stages.trials import Trial
from ctaod_platform.study import Study


class TrialQueue:
    def __init__(self, studies: Sequence[Study], failed_models: Mapping[str, str]) -> None:
        self._studies, self._failed_models = deque(studies), failed_models
        self._waiting: dict[str, list[Study]] = {}  # for each running trial
        self._returned: deque[tuple[list[Trial], Stream]] = deque()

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
        return not any([study.search.peek() for study in self._studies])  # noqa: C419 (every search moves on)

    def peek(self) -> Study | None:
        """A study whose next trial can start now."""
        for study in self._studies:
            while trial := study.search.peek():
                store = study.plan.store
                if trial.id in self._waiting or trial.model.key in self._failed_models:
                    study.search.take()
                    self._waiting.setdefault(trial.id, []).append(study)
                    if cause := self._failed_models.get(trial.model.key):
                        self.finish(trial, {"error": cause})
                elif trial.model.is_in(store) and (not trial.statistics or store.exists(trial.statistics)):
                    return study
                else:
                    break
        return None

    def take(self) -> tuple[list[Trial], Stream] | None:
        """Trials that start as one."""
        if self._returned:
            return self._returned.popleft()
        if not (study := self.peek()):
            return None
        family = study.search.take_family()
        new = [trial for trial in family if trial.id not in self._waiting]
        for trial in family:
            self._waiting.setdefault(trial.id, []).append(study)
        self._studies.rotate(-1)
        return new, study.plan.streams[new[0].stream]

    def put_back(self, trials: list[Trial]) -> None:
        """Trials that have parted from those they were taken with."""
        if trials:
            streams = self._waiting[trials[0].id][0].plan.streams
            self._returned.append((trials, streams[trials[0].stream]))

    def finish(self, trial: Trial, result: Result) -> None:
        if "error" in result:
            note(f"Trial {trial.id} failed: {result['error']}")
        for study in self._waiting.pop(trial.id):
            study.search.finish(trial.id, result)
