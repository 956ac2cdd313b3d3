"""Handing out a study's trials in rounds: only those that the store lacks, and each once."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ctaod_platform.stages.trial_files import Result, status_of
from ctaod_platform.stages.trials import Trial, stored_result
from ctaod_platform.store import Store

# A round is asked for only when all earlier trials have results, so it may depend on them.
Rounds = Callable[["Search"], Iterable[Iterable[Trial]]]


class Search:
    def __init__(self, store: Store, rounds: Rounds) -> None:
        self._store = store
        self.trials: dict[str, Trial] = {}
        self.results: dict[str, Result] = {}
        self.cached: set[str] = set()
        self.on_result: Callable[[Trial], None] = lambda trial: None
        self.is_done = False
        self._rounds = iter(rounds(self))
        self._round: Iterator[Trial] = iter(())
        self._families: dict[object, list[Trial]] = {}
        self._taken_early: set[str] = set()
        self._next: Trial | None = None

    def peek(self) -> Trial | None:
        """The next trial to run. None if the search is done, or waits for results."""
        while not self._next and not self.is_done:
            if (trial := next(self._round, None)) is None:
                if len(self.results) < len(self.trials):
                    break
                following = next(self._rounds, None)
                self._round, self.is_done = iter(following or ()), following is None
                for each in following if isinstance(following, list) else ():
                    self._families.setdefault((each.family or each.id, each.floor), []).append(each)
            elif trial.id in self._taken_early:  # it is listed in its own place, as it is on a rerun
                self._taken_early.remove(trial.id)
                self.trials[trial.id] = self.trials.pop(trial.id)
            elif self._is_to_run(trial):
                self._next = trial
        return self._next

    def take(self) -> Trial | None:
        if trial := self.peek():
            self.trials[trial.id], self._next = trial, None
        return trial

    def take_family(self) -> list[Trial]:
        """The next trial, and those of its round that can share its work. A lazy round offers none."""
        family = [first] if (first := self.take()) else []
        for trial in self._families.pop((first.family or first.id, first.floor), []) if first else ():
            if trial.id not in self.trials:
                self._taken_early.add(trial.id)
            if self._is_to_run(trial):
                self.trials[trial.id] = trial
                family.append(trial)
        return family

    def _is_to_run(self, trial: Trial) -> bool:
        if trial.id not in self.trials and (result := stored_result(self._store, trial)):
            self.trials[trial.id] = trial
            self.cached.add(trial.id)
            self.finish(trial.id, result)
        return trial.id not in self.trials

    def finish(self, trial_id: str, result: Result) -> None:
        self.results[trial_id] = result
        self.on_result(self.trials[trial_id])

    def row(self, trial: Trial) -> dict[str, Any]:
        """A trial as summaries list it."""
        result = self.results.get(trial.id, {})
        about = {
            "id": trial.id,
            "params": trial.params(),
            "varied": trial.varied,
            "training": None if trial.model.given else trial.model.record_file,
            "inputs": {
                "model": trial.model.key,
                "given": trial.model.given and trial.model.given.plain(),
                "statistics": trial.statistics,
            },
            "status": status_of(result) if result else "planned",
        }
        return {"metrics": {}, **result, **about, "cached": trial.id in self.cached}

    def all_finished(self, trials: Iterable[Trial]) -> bool:
        return all(status_of(self.results[trial.id]) == "finished" for trial in trials)
