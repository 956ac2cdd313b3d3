"""The trials of several studies as one queue: those whose model is ready, and each shared one once."""

from collections import deque
from collections.abc import Mapping, Sequence

from ctaod_platform.console import note
from ctaod_platform.stages.streams import Stream
from ctaod_platform.stages.trials import Result, Trial
from ctaod_platform.study import Study


class TrialQueue:
    def __init__(self, studies: Sequence[Study], failed_models: Mapping[str, str]) -> None:
        self._studies, self._failed_models = deque(studies), failed_models
        self._waiting: dict[str, list[Study]] = {}  # for each running trial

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

    def take(self) -> tuple[Trial, Stream] | None:
        if not (study := self.peek()) or not (trial := study.search.take()):
            return None
        self._waiting[trial.id] = [study]
        self._studies.rotate(-1)
        return trial, study.plan.streams[trial.stream]

    def finish(self, trial: Trial, result: Result) -> None:
        if "error" in result:
            note(f"Trial {trial.id} failed: {result['error']}")
        for study in self._waiting.pop(trial.id):
            study.search.finish(trial.id, result)
