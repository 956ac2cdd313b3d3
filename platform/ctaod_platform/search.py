"""Which trials a study runs: fixed ones, then the points that Optuna proposes."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, Self

import optuna
from pydantic import model_validator

from ctaod_core.settings import Settings
from ctaod_platform.stages.trials import Result, Trial, result_file
from ctaod_platform.store import Store

Point = dict[str, Any]
_OBJECTIVES = ("mAP", "fps")
_ASKS_PER_POINT = 20  # a small space runs out of new points


class Range(Settings):
    low: float
    high: float
    log: bool = False

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("a range needs low < high, and low > 0 on a log scale")
        return self


Space = Mapping[str, Sequence[Any] | Range]


def grid(space: Space) -> Iterator[Point]:
    """Every combination; of a range, its two ends."""
    axes = [(axis.low, axis.high) if isinstance(axis, Range) else axis for axis in space.values()]
    return (dict(zip(space, values, strict=True)) for values in itertools.product(*axes))


def grid_size(space: Space) -> int:
    return math.prod(2 if isinstance(axis, Range) else len(axis) for axis in space.values())


class Points:
    """An Optuna study that maximises mAP and FPS, each averaged over a point's streams and seeds.

    The store keeps the points proposed so far. A rerun replays them, finds their trials finished, and so
    rebuilds the study.
    """

    def __init__(
        self, space: Space, integers: set[str], budget: int | None, store: Store, log_file: str
    ) -> None:
        """Without a `budget`, the whole grid. `integers` names the settings that take whole numbers."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._store, self._log_file = store, log_file
        known = (
            list(grid(space))
            if budget is None
            else store.read_json(log_file)
            if store.exists(log_file)
            else []
        )
        self._log: list[Point] = known
        self.budget = len(known) if budget is None else budget
        self.known = known[: self.budget]
        self._asked: list[Point] = []
        # Categories are positions, since a setting's values may be ones that Optuna cannot hold.
        self._space = space
        self._distributions = {name: _distribution(axis, name in integers) for name, axis in space.items()}
        # A sampler that restarted from the same seed would propose its old points again.
        sampler = optuna.samplers.TPESampler(seed=len(known), constant_liar=True)
        self.study = optuna.create_study(directions=["maximize"] * len(_OBJECTIVES), sampler=sampler)
        self._replay = deque(known)

    def ask(self) -> tuple[optuna.Trial, Point] | None:
        if len(self._asked) >= self.budget:
            return None
        replaying = bool(self._replay)
        if replaying:
            self.study.enqueue_trial(
                {name: self._encode(name, value) for name, value in self._replay.popleft().items()}
            )
        for _ in range(_ASKS_PER_POINT):
            proposal = self.study.ask(self._distributions)
            point = {name: self._decode(name, proposal.params[name]) for name in self._space}
            if replaying or point not in self._asked:
                self._asked.append(point)
                if not replaying:
                    self._log.append(point)
                    self._store.write_json(self._log_file, self._log)
                return proposal, point
            self.study.tell(proposal, state=optuna.trial.TrialState.FAIL)
        self.budget = len(self._asked)
        return None

    def tell(self, proposal: optuna.Trial, results: Sequence[Result]) -> None:
        if any("error" in result for result in results):
            self.study.tell(proposal, state=optuna.trial.TrialState.FAIL)
        else:
            self.study.tell(
                proposal, [fmean(result["metrics"][name] for result in results) for name in _OBJECTIVES]
            )

    def _encode(self, name: str, value: Any) -> Any:
        axis = self._space[name]
        return value if isinstance(axis, Range) else axis.index(value)

    def _decode(self, name: str, value: Any) -> Any:
        axis = self._space[name]
        return value if isinstance(axis, Range) else axis[value]


def _distribution(axis: Sequence[Any] | Range, integer: bool) -> optuna.distributions.BaseDistribution:
    if not isinstance(axis, Range):
        return optuna.distributions.CategoricalDistribution(range(len(axis)))
    if integer:
        return optuna.distributions.IntDistribution(int(axis.low), int(axis.high), axis.log)
    return optuna.distributions.FloatDistribution(axis.low, axis.high, axis.log)


class Search:
    """Hands out only the trials that the store lacks, each once."""

    def __init__(
        self,
        store: Store,
        fixed: Sequence[Trial],
        points: Points | None = None,
        trials_at: Callable[[Point], list[Trial]] = lambda point: [],
    ) -> None:
        self._store, self._points, self._trials_at = store, points, trials_at
        self._queue = deque(fixed)
        self._open: list[tuple[optuna.Trial, list[str]]] = []
        self.trials: dict[str, Trial] = {}
        self.results: dict[str, Result] = {}
        self.cached: set[str] = set()
        self.on_result: Callable[[Trial, Result], None] = lambda trial, result: None

    def peek(self) -> Trial | None:
        """The next trial to run, or None if there will be no more."""
        while self._queue or self._expand():
            trial = self._queue[0]
            if trial.id not in self.trials:
                if not self._store.exists(result_file(trial.id)):
                    return trial
                self.trials[trial.id] = trial
                self.cached.add(trial.id)
                self.finish(trial.id, self._store.read_json(result_file(trial.id)))
            self._queue.popleft()
        return None

    def take(self) -> Trial | None:
        if trial := self.peek():
            self.trials[trial.id] = self._queue.popleft()
        return trial

    def finish(self, trial_id: str, result: Result) -> None:
        self.results[trial_id] = result
        self.on_result(self.trials[trial_id], result)
        self._tell_complete()

    def _expand(self) -> bool:
        self._tell_complete()
        if not (asked := self._points and self._points.ask()):
            return False
        trials = self._trials_at(asked[1])
        self._open.append((asked[0], [trial.id for trial in trials]))
        self._queue.extend(trials)
        return True

    def _tell_complete(self) -> None:
        for proposal, ids in list(self._open):
            if self._points and all(each in self.results for each in ids):
                self._open.remove((proposal, ids))
                self._points.tell(proposal, [self.results[each] for each in ids])
