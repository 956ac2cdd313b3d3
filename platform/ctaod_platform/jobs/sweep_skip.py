"""Sweep tau1 and tau2, and any other settings, beside Direct-Test, always updating and Evenly-Skip."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Discriminator, Field, PositiveInt, Tag, field_validator, model_validator

from ctaod_core.adaptation.methods.align_skip import AlignSkipSettings
from ctaod_core.adaptation.statistics import SourceSettings
from ctaod_core.errors import unknown_name
from ctaod_core.runtime import DeviceName
from ctaod_core.settings import Seed
from ctaod_platform.jobs import JOBS, Job
from ctaod_platform.plan import Plan, split_settings
from ctaod_platform.recommendation import recommendation
from ctaod_platform.search import Point, Points, Range, Search, grid, grid_size
from ctaod_platform.specs import DatasetSpec, RunSettings, StudySpec
from ctaod_platform.stages.trials import Trial
from ctaod_platform.store import Store
from ctaod_platform.study import Study, study_key
from ctaod_platform.synthetic import synthetic_study

MAX_POINTS = 20_000
_METHOD = "align-skip"
_SEARCHABLE = AlignSkipSettings.model_fields | RunSettings.model_fields
# Each value of these may need its own source statistics, which are built before the trials start.
_DECIDE_STATISTICS = {"preset", *SourceSettings.model_fields, *RunSettings.model_fields}

Axis = Annotated[
    Annotated[Annotated[tuple[Any, ...], Field(min_length=1)], Tag("<values>")]
    | Annotated[Range, Tag("<range>")],
    Discriminator(lambda axis: "<range>" if isinstance(axis, Mapping | Range) else "<values>"),
]


class SweepSkipSpec(StudySpec):
    source: tuple[DatasetSpec, ...] = ()
    method: dict[str, Any] = Field(default_factory=dict)  # settings that all trials share
    search: dict[str, Axis] = Field(min_length=1)
    sampler: Literal["grid", "tpe"] = "grid"
    points: int = Field(24, ge=1, le=MAX_POINTS)  # how many the tpe sampler proposes
    evenly_skip: tuple[PositiveInt, ...] = (2, 10)
    seeds: tuple[Seed, ...] = Field((0,), min_length=1)
    tolerance: float = Field(0.005, ge=0, le=1)  # of mAP, for the recommendation

    @model_validator(mode="before")
    @classmethod
    def _point_to_the_right_section(cls, values: Any) -> Any:
        for name in values.keys() & _SEARCHABLE.keys() if isinstance(values, Mapping) else ():
            section = "run" if name in RunSettings.model_fields else "method"
            raise ValueError(f"write '{name}' as search.{name} to sweep it, or as {section}.{name} to fix it")
        return values

    @field_validator("source", "evenly_skip", "seeds", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return value if isinstance(value, list | tuple) else [] if value is None else [value]

    @field_validator("method")
    @classmethod
    def _known_method_settings(cls, values: dict[str, Any]) -> dict[str, Any]:
        for name in values.keys() - AlignSkipSettings.model_fields.keys():
            raise unknown_name("setting", name, AlignSkipSettings.model_fields)
        return values

    @field_validator("search", mode="before")
    @classmethod
    def _single_values_are_lists(cls, space: Any) -> Any:
        if not isinstance(space, Mapping):
            return space
        return {
            name: axis if isinstance(axis, list | tuple | Mapping | Range) else [axis]
            for name, axis in space.items()
        }

    @model_validator(mode="after")
    def _valid_search(self) -> Self:
        for name, axis in self.search.items():
            if name not in _SEARCHABLE:
                raise ValueError(f"search: {unknown_name('setting', name, _SEARCHABLE)}")
            if name in self.method:
                raise ValueError(
                    f"'{name}' is in both `method` and `search`; set its values in `search` alone"
                )
            if isinstance(axis, Range) and self.sampler == "grid":
                raise ValueError(f"search.{name}: a grid needs a list of values; for a range set sampler=tpe")
            if isinstance(axis, Range) and name in _DECIDE_STATISTICS:
                raise ValueError(
                    f"search.{name}: each value needs its own source statistics, so list the values"
                )
        if grid_size(self.search) > MAX_POINTS:
            raise ValueError(
                f"search: {grid_size(self.search):,} combinations are over the limit of {MAX_POINTS:,}"
            )
        # Values as validated, so that 4, 4.0 and "4" are one value, and infinity is valid JSON.
        values: dict[str, dict[Any, None]] = {name: {} for name in self.search}
        for point in grid(self.search):
            settings, run = split_settings(_METHOD, self.run, self.method | point, "method or search")
            plain = settings.plain() | run.plain()
            self.method.update({name: plain[name] for name in self.method})
            for name in point:
                values[name][plain[name]] = None
        self.search.update(
            {name: tuple(values[name]) for name, axis in self.search.items() if not isinstance(axis, Range)}
        )
        return self


@JOBS.register("sweep_skip")
class SweepSkip(Job):
    spec_type = SweepSkipSpec

    def default_config(self) -> dict[str, Any]:
        return {
            **synthetic_study("sweep-skip-synthetic"),
            "search": {"tau1": [1.1, 100, 300, "inf"], "tau2": [1.05, 4, 20]},
        }

    def plan(self, spec: SweepSkipSpec, store: Store, device: DeviceName) -> Study:
        plan = Plan(spec, spec.source, store, device)
        plan.require_labels()
        seeds = sorted(set(spec.seeds))

        def trials(method: str, point: Point) -> list[Trial]:
            return plan.trials(method, spec.method | point, [*spec.search, "every"], seeds)

        # Baselines share each listed value that applies to them, such as r. A range leaves them its default.
        listed = {name: axis for name, axis in spec.search.items() if not isinstance(axis, Range)}
        baselines: dict[str, Trial] = {}
        for point in grid(listed):
            evenly = [
                trial
                for every in spec.evenly_skip
                for trial in trials("evenly-skip", point | {"every": every})
            ]
            for trial in (*trials("direct", point), *trials("align", point), *evenly):
                baselines.setdefault(trial.id, trial)

        is_grid = spec.sampler == "grid"
        key = study_key(
            "sweep_skip", plan, spec.model_dump(mode="json", include={"method", "search", "sampler", "seeds"})
        )
        integers = {name for name in spec.search if _takes_integers(_SEARCHABLE[name].annotation)}
        points = Points(
            spec.search, integers, None if is_grid else spec.points, store, f"studies/{key}/points.json"
        )
        swept = [trial for point in points.known for trial in trials(_METHOD, point)]
        return Study(
            job="sweep_skip",
            id=key,
            plan=plan,
            search=Search(store, list(baselines.values()), points, lambda point: trials(_METHOD, point)),
            known_trials=[*baselines.values(), *swept],
            trial_count=len(baselines) + points.budget * len(plan.streams) * len(seeds),
            conclude=lambda rows: {"recommended": recommendation(rows, spec.tolerance, plan)},
        )


def _takes_integers(annotation: Any) -> bool:
    return annotation is int or any(_takes_integers(inner) for inner in get_args(annotation))
