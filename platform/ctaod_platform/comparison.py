"""Tables whose rows are methods. A row with several settings reports the one that validates best."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import Any

from ctaod_core.errors import InputError
from ctaod_platform.console import note
from ctaod_platform.gains import gain_over_direct
from ctaod_platform.plan import Plan
from ctaod_platform.search import Search
from ctaod_platform.selection import Selection
from ctaod_platform.spaces import Point, grid
from ctaod_platform.stages.trials import Trial
from ctaod_platform.study import Study, Summary, study_key
from ctaod_platform.study_specs import SelectingSpec


@dataclass(frozen=True, eq=False)
class Row:
    table: str
    name: str
    method: str
    settings: Mapping[str, Any]
    search: Mapping[str, Sequence[Any]]
    shown: Sequence[str]  # the settings that name its trials


class Comparison:
    def __init__(self, spec: SelectingSpec, plan: Plan, rows: Sequence[Row], *, choose_row: bool) -> None:
        """With `choose_row`, the rows compete on the validation streams too."""
        self._spec, self._plan, self._rows = spec, plan, rows
        self._candidates = {row: list(grid(row.search)) for row in rows}
        self._validated = [
            row for row in rows if len(self._candidates[row]) > 1 or (choose_row and len(rows) > 1)
        ]
        self._selection = selection = Selection(spec, plan, has_choice=bool(self._validated))
        self._refusals = {
            row: {
                name: reason
                for name in plan.streams
                if (reason := plan.refusal(row.method, row.settings, name))
            }
            for row in rows
        }
        for row, reasons in self._refusals.items():
            if set(selection.reported) <= reasons.keys():
                raise InputError(next(iter(reasons.values())))
            if row in self._validated and set(selection.choosing) <= reasons.keys():
                raise InputError(
                    f"no validation stream can choose for {row.name}: {next(iter(reasons.values()))}"
                )
            for reason in dict.fromkeys(reasons.values()):
                note(f"Left out: {reason}")
        self._direct = plan.trials("direct", {}, (), selection.seeds)
        self._chosen: dict[Row, Point] = {
            row: self._candidates[row][0] for row in rows if row not in self._validated
        }
        self._scores: dict[Row, float] = {}

    def study(self, job: str, conclude: Callable[["Comparison", Search], Summary]) -> Study:
        selection, plan = self._selection, self._plan
        # Made for every candidate, so that the source statistics of whichever is chosen get built.
        reported = {
            row: [self._trials(row, point, selection.reported) for point in self._candidates[row]]
            for row in self._rows
        }
        certain = chain(
            self._direct, self._validation_trials(), *(own[0] for own in reported.values() if len(own) == 1)
        )
        known = {trial.id: trial for trial in certain}
        open_ended = [trial for own in reported.values() for trial in own[0] if trial.id not in known]
        settings = sorted(known), [(row.name, reported[row][0][0].id) for row in self._rows]
        return Study(
            job=job,
            id=study_key(job, plan, settings, self._spec.prune),
            plan=plan,
            search=Search(plan.store, self._rounds),
            known_trials=list(known.values()),
            expected_streams=[trial.stream for trial in (*known.values(), *open_ended)],
            conclude=lambda search: {**self._summary(search), **conclude(self, search)},
            validation=selection.validation,
        )

    def best_row(self, search: Search, tolerance: float) -> Summary | None:
        """Of the rows within `tolerance` of the best on the choosing streams, the one that trains least."""

        def cost(row: Row) -> tuple[float, float]:
            trials = self._trials(row, self._chosen[row], self._selection.choosing)
            return fmean(
                search.results[each.id]["metrics"]["trained_parameters"] for each in trials
            ), -self._scores[row]

        floor = max(self._scores.values(), default=0) - tolerance
        good = [row for row, score in self._scores.items() if score >= floor]
        if not good:
            return None
        row = min(good, key=cost)
        trials = self._trials(row, self._chosen[row], self._selection.reported)
        if not search.all_finished(trials):
            return None
        return {"varied": trials[0].varied, **self._outcome(trials, search), "tolerance": tolerance}

    def _trials(self, row: Row, point: Point, streams: Iterable[str]) -> list[Trial]:
        possible = [name for name in streams if name not in self._refusals[row]]
        return self._plan.trials(
            row.method, {**row.settings, **point}, row.shown, self._selection.seeds, possible
        )

    def _validation_trials(self) -> Iterator[Trial]:
        for row in self._validated:
            for point in self._candidates[row]:
                yield from self._trials(row, point, self._selection.choosing)

    def _rounds(self, search: Search) -> Iterator[Iterable[Trial]]:
        selection = self._selection
        yield from selection.rounds_before_pruning(self._direct)
        fixed = [
            trial
            for row, point in self._chosen.items()
            for trial in self._trials(row, point, selection.reported)
        ]
        yield chain(self._direct, selection.prunable(self._validation_trials(), self._direct, search), fixed)
        for row in self._validated:
            for point in self._candidates[row]:
                if search.all_finished(trials := self._trials(row, point, selection.choosing)):
                    score = fmean(search.results[trial.id]["metrics"]["mAP"] for trial in trials)
                    if score > self._scores.get(row, -1):
                        self._scores[row], self._chosen[row] = score, point
        yield [
            trial
            for row, point in self._chosen.items()
            for trial in self._trials(row, point, selection.reported)
        ]

    def _outcome(self, trials: Sequence[Trial], search: Search) -> Summary:
        means = {
            name: fmean(search.results[trial.id]["metrics"][name] for trial in trials)
            for name in ("mAP", "fps", "update_share")
        }
        return {
            **means,
            "trials": [trial.id for trial in trials],
            "gain": gain_over_direct(trials, search, self._plan),
        }

    def _summary(self, search: Search) -> Summary:
        rows = []
        for row in self._rows:
            point, cells = self._chosen.get(row), {}
            for stream in self._selection.reported:
                trials = [] if point is None else self._trials(row, point, [stream])
                if trials and search.all_finished(trials):
                    cells[stream] = self._outcome(trials, search)
            refused = {
                name: why for name, why in self._refusals[row].items() if name in self._selection.reported
            }
            chosen = point if len(self._candidates[row]) > 1 else {}
            rows.append(
                {"table": row.table, "name": row.name, "chosen": chosen, "streams": cells, "refused": refused}
            )
        return {"rows": rows, "selection": self._selection.rule}
