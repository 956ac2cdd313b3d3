"""The points of a search, as Optuna proposes them."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any

import optuna

from ctaod_platform.search import Search
from ctaod_platform.spaces import Point, Range, Space, grid
from ctaod_platform.stages.trial_files import Result, status_of
from ctaod_platform.stages.trials import Trial
from ctaod_platform.store import Store, if_stored

_ASKS_PER_POINT = 20  # a small space runs out of new points


class Points:
    """An Optuna study that maximises some metrics, each averaged over a point's streams and seeds.

    The store keeps the points proposed so far. A rerun replays them, finds their trials finished, and so
    rebuilds the study.
    """

    def __init__(
        self,
        space: Space,
        integers: set[str],
        budget: int | None,
        store: Store,
        log_file: str,
        objectives: Sequence[str] = ("mAP", "fps"),
    ) -> None:
        """Without a `budget`, the whole grid. `integers` names the settings that take whole numbers."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._store, self._log_file, self._objectives = store, log_file, objectives
        if budget is None:
            known = list(grid(space))
        else:
            known = (if_stored(store.read_json, log_file) or {"points": []})["points"]
        self._log: list[Point] = known
        self.budget = len(known) if budget is None else budget
        self.known = known[: self.budget]
        self.asked: list[Point] = []
        # Categories are positions, since a setting's values may be ones that Optuna cannot hold.
        self._space = space
        self._distributions = {name: _distribution(axis, name in integers) for name, axis in space.items()}
        # A sampler that restarted from the same seed would propose its old points again.
        sampler = optuna.samplers.TPESampler(seed=len(known), constant_liar=True)
        self.study = optuna.create_study(directions=["maximize"] * len(objectives), sampler=sampler)
        self._replay = deque(known)
        self._untold: dict[optuna.Trial, Sequence[Trial]] = {}

    def trials(self, trials_at: Callable[[Point], Sequence[Trial]], search: Search) -> Iterator[Trial]:
        """Each point is proposed as late as possible, when the sampler knows most."""
        while True:
            if not self._replay:
                self.tell_finished(search)
            if (asked := self._ask()) is None:
                return
            self._untold[asked[0]] = trials_at(asked[1])
            yield from self._untold[asked[0]]

    def tell_finished(self, search: Search) -> None:
        for proposal, trials in list(self._untold.items()):
            if all(trial.id in search.results for trial in trials):
                self._tell(proposal, [search.results[trial.id] for trial in self._untold.pop(proposal)])

    def _ask(self) -> tuple[optuna.Trial, Point] | None:
        if len(self.asked) >= self.budget:
            return None
        replaying = bool(self._replay)
        if replaying:
            self.study.enqueue_trial(
                {name: self._encode(name, value) for name, value in self._replay.popleft().items()}
            )
        for _ in range(_ASKS_PER_POINT):
            proposal = self.study.ask(self._distributions)
            point = {name: self._decode(name, proposal.params[name]) for name in self._space}
            if replaying or point not in self.asked:
                self.asked.append(point)
                if not replaying:
                    self._log.append(point)
                    self._store.write_json(self._log_file, {"points": self._log})
                return proposal, point
            self.study.tell(proposal, state=optuna.trial.TrialState.FAIL)
        self.budget = len(self.asked)
        return None

    def _tell(self, proposal: optuna.Trial, results: Sequence[Result]) -> None:
        if unfinished := set(map(status_of, results)) - {"finished"}:
            state = optuna.trial.TrialState
            self.study.tell(proposal, state=state.FAIL if "failed" in unfinished else state.PRUNED)
        else:
            self.study.tell(
                proposal, [fmean(result["metrics"][name] for result in results) for name in self._objectives]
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
