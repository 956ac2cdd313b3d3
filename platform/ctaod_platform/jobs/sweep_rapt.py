"""Sweep the cluster count and RAPT's other settings over splits and seeds, beside plain training."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from ctaod_core.generalization.objectives.rapt import RaptSettings
from ctaod_core.runtime import DeviceName
from ctaod_platform.jobs import JOBS, StudyJob
from ctaod_platform.spaces import MAX_POINTS, Axis, Range, check_ranges
from ctaod_platform.split_comparison import SplitComparison
from ctaod_platform.split_plan import SplitPlan
from ctaod_platform.split_study_specs import ObjectiveNames, RowSpec, SplitStudySpec
from ctaod_platform.store import Store
from ctaod_platform.study import Study
from ctaod_platform.synthetic import synthetic_splits


class SweepRaptSpec(SplitStudySpec):
    objectives: ObjectiveNames = ()  # that RAPT and its baseline both train with
    settings: dict[str, Any] = Field(default_factory=dict)  # that all trials share
    search: dict[str, Axis] = Field(min_length=1)
    sampler: Literal["grid", "tpe"] = "grid"
    points: int = Field(24, ge=1, le=MAX_POINTS)  # how many the tpe sampler proposes for each split

    def all_rows(self) -> tuple[RowSpec, ...]:
        """The baseline shares each fixed or listed value that is not RAPT's, such as the learning rate."""
        others = tuple(name for name in self.objectives if name != "rapt")
        settings, search = (
            {
                name: value
                for name, value in own.items()
                if name not in RaptSettings.model_fields and not isinstance(value, Range)
            }
            for own in (self.settings, self.search)
        )
        return (
            RowSpec(name="+".join(others) or "plain", objectives=others, settings=settings, search=search),
            RowSpec(
                name="+".join([*others, "rapt"]),
                objectives=(*others, "rapt"),
                settings=self.settings,
                search=self.search,
            ),
        )

    @model_validator(mode="after")
    def _valid_ranges(self) -> Self:
        check_ranges(self.search, self.sampler, self.fields_of(self.all_rows()[-1]))
        return self


def rapt_comparison(spec: SweepRaptSpec, store: Store, device: DeviceName) -> SplitComparison:
    return SplitComparison(
        "sweep_rapt", SplitPlan(spec, store, device), spec.points if spec.sampler == "tpe" else None
    )


@JOBS.register("sweep_rapt")
class SweepRapt(StudyJob):
    spec_type = SweepRaptSpec

    def default_config(self) -> dict[str, Any]:
        study = synthetic_splits("sweep-rapt-synthetic", "synthetic-density", "synthetic-context")
        return {**study, "search": {"clusters": [1, 4, 16]}, "seeds": [0]}

    def plan(self, spec: SweepRaptSpec, store: Store, device: DeviceName) -> Study:
        return rapt_comparison(spec, store, device).study()
