"""Sweep tau1 and tau2, and any other settings, beside Direct-Test, always updating and Evenly-Skip."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from ctaod_core.adaptation.methods.align_skip import AlignSkipSettings
from ctaod_core.adaptation.statistics import SourceSettings
from ctaod_core.runtime import DeviceName
from ctaod_dashboards.tables import percent
from ctaod_dashboards.tradeoff import group_settings, recommend
from ctaod_platform.gains import gain_over_direct
from ctaod_platform.jobs import JOBS, StudyJob
from ctaod_platform.plan import Plan, study_key
from ctaod_platform.points import Points
from ctaod_platform.search import Search
from ctaod_platform.selection import Selection
from ctaod_platform.spaces import (
    MAX_POINTS,
    Axis,
    Point,
    Range,
    check_ranges,
    checked_space,
    grid,
    grid_size,
    integer_settings,
)
from ctaod_platform.specs import OneOrMany, RunSettings
from ctaod_platform.stages.trials import Trial
from ctaod_platform.store import Store
from ctaod_platform.study import Study, Summary
from ctaod_platform.study_specs import SelectingSpec
from ctaod_platform.synthetic import synthetic_study

_METHOD = "align-skip"
_SEARCHABLE = AlignSkipSettings.model_fields | RunSettings.model_fields
# Each value of these may need its own source statistics, which are built before the trials start.
_DECIDE_STATISTICS = {"preset", *SourceSettings.model_fields, *RunSettings.model_fields}


class SweepSkipSpec(SelectingSpec):
    method: dict[str, Any] = Field(default_factory=dict)  # settings that all trials share
    search: dict[str, Axis] = Field(min_length=1)
    sampler: Literal["grid", "tpe"] = "grid"
    points: int = Field(24, ge=1, le=MAX_POINTS)  # how many the tpe sampler proposes
    evenly_skip: Annotated[tuple[PositiveInt, ...], OneOrMany] = (2, 10)
    tolerance: float = Field(0.005, ge=0, le=1)  # of mAP, for the recommendation
    report: Literal["all", "chosen"] = "all"  # which points go on from validation to the reported streams

    @model_validator(mode="before")
    @classmethod
    def _point_to_the_right_section(cls, values: Any) -> Any:
        for name in values.keys() & _SEARCHABLE.keys() if isinstance(values, Mapping) else ():
            section = "run" if name in RunSettings.model_fields else "method"
            raise ValueError(f"write '{name}' as search.{name} to sweep it, or as {section}.{name} to fix it")
        return values

    @model_validator(mode="after")
    def _valid_search(self) -> Self:
        check_ranges(self.search, self.sampler, _SEARCHABLE)
        for name, axis in self.search.items():
            if isinstance(axis, Range) and name in _DECIDE_STATISTICS:
                raise ValueError(
                    f"search.{name}: each value needs its own source statistics, so list the values"
                )
        checked_space(_METHOD, self.run, self.method, self.search, _SEARCHABLE, "method")
        return self


@JOBS.register("sweep_skip")
class SweepSkip(StudyJob):
    spec_type = SweepSkipSpec

    def default_config(self) -> dict[str, Any]:
        return {
            **synthetic_study("sweep-skip-synthetic", validation=True),
            "search": {"tau1": [1.1, 100, 300, "inf"], "tau2": [1.05, 4, 20]},
            "report": "chosen",
        }

    def plan(self, spec: SweepSkipSpec, store: Store, device: DeviceName) -> Study:
        return _Sweep(spec, Plan(spec, store, device)).study()


class _Sweep:
    def __init__(self, spec: SweepSkipSpec, plan: Plan) -> None:
        self._spec, self._plan = spec, plan
        self._selection = Selection(spec, plan, has_choice=grid_size(spec.search) > 1)
        # Baselines share each listed value that applies to them, such as r. A range leaves them its default.
        baselines: dict[str, Trial] = {}
        for point in grid({name: axis for name, axis in spec.search.items() if not isinstance(axis, Range)}):
            evenly = (("evenly-skip", {"every": every}) for every in spec.evenly_skip)
            for method, own in (("direct", {}), ("align", {}), *evenly):
                baselines |= {trial.id: trial for trial in self._trials(point | own, plan.streams, method)}
        self._baselines = list(baselines.values())
        deciding = spec.model_dump(mode="json", include={"method", "search", "sampler", "seeds", "prune"})
        self._key = study_key("sweep_skip", plan, deciding, self._selection.validation)
        integers = integer_settings(_SEARCHABLE)
        budget = None if spec.sampler == "grid" else spec.points
        self._points = Points(spec.search, integers, budget, plan.store, f"studies/{self._key}/points.json")
        self._chosen: Point | None = None

    def study(self) -> Study:
        selection, points, everywhere = self._selection, self._points, self._spec.report == "all"
        streams = self._plan.streams if everywhere else selection.choosing
        chosen_on = [] if everywhere or not selection.validation else selection.reported
        return Study(
            job="sweep_skip",
            id=self._key,
            plan=self._plan,
            search=Search(self._plan.store, self._rounds),
            known_trials=[
                *self._baselines,
                *(trial for point in points.known for trial in self._trials(point, streams)),
            ],
            expected_streams=[trial.stream for trial in self._baselines]
            + [*[*streams] * points.budget, *chosen_on] * len(selection.seeds),
            conclude=self._conclusion,
            validation=selection.validation,
            selection=selection.rule,
        )

    def _trials(self, point: Point, streams: Iterable[str], method: str = _METHOD) -> list[Trial]:
        varied = [*self._spec.search, "every"]
        return self._plan.trials(method, self._spec.method | point, varied, self._selection.seeds, streams)

    def _rounds(self, search: Search) -> Iterator[Iterable[Trial]]:
        selection = self._selection

        def candidates(point: Point) -> Sequence[Trial]:
            return list(selection.prunable(self._trials(point, selection.choosing), self._baselines, search))

        yield from selection.rounds_before_pruning(self._baselines)
        trials = chain(self._baselines, self._points.trials(candidates, search))
        # A grid is known in advance, so its trials can share their work.
        yield list(trials) if self._spec.sampler == "grid" else trials
        self._points.tell_finished(search)
        rows = [search.row(trial) for trial in search.trials.values() if trial.stream in selection.choosing]
        if choice := recommend(group_settings(rows), self._spec.tolerance):
            self._chosen = choice.varied
            survivors = (point for point in self._points.asked if search.all_finished(candidates(point)))
            points = survivors if self._spec.report == "all" else [choice.varied]
            yield [trial for point in points for trial in self._trials(point, selection.reported)]

    def _conclusion(self, search: Search) -> Summary:
        trials = [] if self._chosen is None else self._trials(self._chosen, self._selection.reported)
        recommended = None
        for setting in group_settings([search.row(trial) for trial in trials]):
            recommended = {
                **{name: trials[0].params()[name] for name in ("tau1", "tau2")},
                **{name: setting.mean(name) for name in ("mAP", "fps", "update_share")},
                "varied": setting.varied,
                "trials": [trial.id for trial in trials],
                "reason": "It updates least of the align-skip settings within "
                f"{percent(self._spec.tolerance)} points of their best.",
                "gain": gain_over_direct(trials, search, self._plan),
            }
        return {"recommended": recommended}
