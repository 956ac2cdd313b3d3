"""Compare objectives and detectors on splits: the tables of the generalization paper."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from ctaod_core.runtime import DeviceName
from ctaod_platform.jobs import JOBS, StudyJob
from ctaod_platform.spaces import Range
from ctaod_platform.split_comparison import SplitComparison
from ctaod_platform.split_plan import SplitPlan
from ctaod_platform.split_study_specs import BASELINE, RowSpec, SplitStudySpec
from ctaod_platform.store import Store
from ctaod_platform.study import Study
from ctaod_platform.synthetic import synthetic_splits

PAPER_ROWS = tuple(map(RowSpec.model_validate, ("plain", "retinanet", "jigen", "rsc", "stablenet", "rapt")))


class BenchmarkGeneralizationSpec(SplitStudySpec):
    rows: Annotated[
        tuple[RowSpec, ...],
        Field(min_length=1),
        BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value),
    ] = PAPER_ROWS

    def all_rows(self) -> tuple[RowSpec, ...]:
        baselines = [row for row in self.rows if row.name == BASELINE.name] or [BASELINE]
        return (*baselines, *(row for row in self.rows if row.name != BASELINE.name))

    @model_validator(mode="after")
    def _listed_values(self) -> Self:
        for row in self.rows:
            if any(isinstance(axis, Range) for axis in row.search.values()):
                raise ValueError(f"{row.name}: search: list the values; only sweep_rapt samples from ranges")
        return self


@JOBS.register("benchmark_generalization")
class BenchmarkGeneralization(StudyJob):
    spec_type = BenchmarkGeneralizationSpec

    def default_config(self) -> dict[str, Any]:
        return synthetic_splits("benchmark-generalization-synthetic", "synthetic-link")

    def plan(self, spec: BenchmarkGeneralizationSpec, store: Store, device: DeviceName) -> Study:
        return SplitComparison("benchmark_generalization", SplitPlan(spec, store, device)).study()
