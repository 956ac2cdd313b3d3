"""Tables whose rows are methods. A row with several settings reports the one that validates best."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import Any, NamedTuple

from ctaod_core.errors import InputError
from ctaod_dashboards.tables import percent
from ctaod_platform.console import note
from ctaod_platform.gains import gain_over_direct
from ctaod_platform.plan import Plan, study_key
from ctaod_platform.search import Search
from ctaod_platform.selection import Selection
from ctaod_platform.spaces import Point, grid
from ctaod_platform.stages.trials import Trial
from ctaod_platform.study import Study, Summary
from ctaod_platform.study_specs import SelectingSpec


@dataclass(frozen=True, eq=False)
class Row:
    table: str
    name: str
    method: str
    settings: Mapping[str, Any]
    search: Mapping[str, Sequence[Any]]
    shown: Sequence[str]  # the settings that name its trials

    @property
    def candidates(self) -> list[Point]:
        return list(grid(self.search))


class _Choice(NamedTuple):
    point: Point
    score: float = 0.0  # where it was chosen, if there was a choice


class Comparison:
    def __init__(self, spec: SelectingSpec, plan: Plan, rows: Sequence[Row], *, choose_row: bool) -> None:
        """With `choose_row`, the rows compete on the validation streams too."""
        self._spec, self._plan, self._rows = spec, plan, rows
        self._validated = [row for row in rows if len(row.candidates) > 1 or (choose_row and len(rows) > 1)]
        self._selection = selection = Selection(spec, plan, has_choice=bool(self._validated))
        self._refusals: dict[Row, dict[str, str]] = {}
        for row in rows:
            values = {**row.settings, **row.candidates[0]}
            reasons = {name: why for name in plan.streams if (why := plan.refusal(row.method, values, name))}
            needed = [selection.reported, *[selection.choosing] * (row in self._validated)]
            if any(set(streams) <= reasons.keys() for streams in needed):
                raise InputError(next(iter(reasons.values())))
            for reason in dict.fromkeys(reasons.values()):
                note(f"Left out: {reason}")
            self._refusals[row] = reasons
        self._direct = plan.trials("direct", {}, (), selection.seeds)
        # By row and reported stream.
        self._choices = {
            (row, stream): _Choice(row.candidates[0])
            for row in rows
            for stream in self._possible(row, selection.reported)
            if row not in self._validated
        }

    def study(self, job: str, conclude: Callable[["Comparison", Search], Summary]) -> Study:
        selection, plan = self._selection, self._plan
        # Made for every candidate, so that the source statistics of whichever is chosen get built.
        reported = [
            [self._trials(row, point, selection.reported) for point in row.candidates] for row in self._rows
        ]
        certain = chain(
            self._direct, self._validation_trials(), *(own[0] for own in reported if len(own) == 1)
        )
        known = {trial.id: trial for trial in certain}
        open_ended = {trial.id: trial for own in reported for trial in own[0] if trial.id not in known}
        names = [(row.name, own[0][0].id) for row, own in zip(self._rows, reported, strict=True)]
        return Study(
            job=job,
            id=study_key(job, plan, sorted(known), names, self._spec.prune),
            plan=plan,
            search=Search(plan.store, self._rounds),
            known_trials=list(known.values()),
            expected_streams=[trial.stream for trial in (known | open_ended).values()],
            conclude=lambda search: {**self._summary(search), **conclude(self, search)},
            validation=selection.validation,
            selection=selection.rule,
        )

    def best_row(self, search: Search, tolerance: float) -> Summary | None:
        """Of the rows within `tolerance` of the best where they were chosen, the one that trains least."""
        streams, scores, trials = self._selection.reported, {}, {}
        for row in self._validated:
            if all((row, stream) in self._choices for stream in streams):
                trials[row] = [trial for stream in streams for trial in self._chosen_trials(row, stream)]
                if search.all_finished(trials[row]):
                    scores[row] = fmean(self._choices[row, stream].score for stream in streams)
        if not scores:
            return None
        best = min(
            (row for row, score in scores.items() if score >= max(scores.values()) - tolerance),
            key=lambda row: (_mean(trials[row], "trained_parameters", search), -scores[row]),
        )
        common = {
            name: value
            for name, value in trials[best][0].varied.items()
            if all(trial.varied[name] == value for trial in trials[best])
        }
        reason = f"It trains least of the rows within {percent(tolerance)} points of their best."
        return {"varied": common, **self._outcome(trials[best], search), "reason": reason}

    def _possible(self, row: Row, streams: Iterable[str]) -> list[str]:
        return [name for name in streams if name not in self._refusals[row]]

    def _trials(self, row: Row, point: Point, streams: Iterable[str]) -> list[Trial]:
        values, seeds = {**row.settings, **point}, self._selection.seeds
        return self._plan.trials(row.method, values, row.shown, seeds, self._possible(row, streams))

    def _chosen_trials(self, row: Row, stream: str) -> list[Trial]:
        choice = self._choices.get((row, stream))
        return self._trials(row, choice.point, [stream]) if choice else []

    def _validation_trials(self) -> Iterator[Trial]:
        for row in self._validated:
            for point in row.candidates:
                yield from self._trials(row, point, self._selection.choosing)

    def _rounds(self, search: Search) -> Iterator[Iterable[Trial]]:
        def reported() -> list[Trial]:
            return [trial for row, stream in self._choices for trial in self._chosen_trials(row, stream)]

        yield from self._selection.rounds_before_pruning(self._direct)
        candidates = self._selection.prunable(self._validation_trials(), self._direct, search)
        yield [*self._direct, *reported(), *candidates]
        for row in self._validated:
            for stream in self._possible(row, self._selection.reported):
                options = [
                    _Choice(point, _mean(trials, "mAP", search))
                    for point in row.candidates
                    if search.all_finished(trials := self._trials(row, point, self._selection.judges(stream)))
                ]
                if options:
                    self._choices[row, stream] = max(options, key=lambda option: option.score)
        yield reported()

    def _outcome(self, trials: Sequence[Trial], search: Search) -> Summary:
        return {
            **{name: _mean(trials, name, search) for name in ("mAP", "fps", "update_share")},
            "trials": [trial.id for trial in trials],
            "gain": gain_over_direct(trials, search, self._plan),
        }

    def _summary(self, search: Search) -> Summary:
        rows = []
        for row in self._rows:
            cells = {
                stream: {
                    "chosen": self._choices[row, stream].point if len(row.candidates) > 1 else {},
                    **self._outcome(trials, search),
                }
                for stream in self._selection.reported
                if (trials := self._chosen_trials(row, stream)) and search.all_finished(trials)
            }
            rows.append(
                {"table": row.table, "name": row.name, "streams": cells, "refused": self._refusals[row]}
            )
        return {"rows": rows}


def _mean(trials: Iterable[Trial], metric: str, search: Search) -> float:
    return fmean(search.results[trial.id]["metrics"][metric] for trial in trials)
