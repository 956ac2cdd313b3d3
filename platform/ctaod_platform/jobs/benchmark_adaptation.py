"""Compare adaptation methods, stream by stream: the paper's Tables 1, 2 and 6."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from ctaod_core.adaptation.methods import METHODS
from ctaod_core.runtime import DeviceName
from ctaod_core.settings import Settings
from ctaod_platform.comparison import Comparison, Row
from ctaod_platform.jobs import JOBS, StudyJob
from ctaod_platform.plan import Plan
from ctaod_platform.spaces import Grid, checked_space
from ctaod_platform.specs import Name, RunSettings, require_distinct
from ctaod_platform.store import Store
from ctaod_platform.study import Study
from ctaod_platform.study_specs import SelectingSpec
from ctaod_platform.synthetic import synthetic_study

PAPER_METHODS = ("direct", "norm", "dua", "actmad", "mean-teacher", "align", "align-skip")


class MethodSpec(Settings):
    """A bare string is a method with its defaults."""

    method: str
    name: Name | None = None  # in the tables; default: the method's
    settings: dict[str, Any] = Field(default_factory=dict)
    search: Grid = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"method": value.strip().lower()} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _valid(self) -> Self:
        known = METHODS[self.method].settings_type.model_fields
        checked_space(self.method, RunSettings(), self.settings, self.search, known, "settings")
        return self


class BenchmarkSpec(SelectingSpec):
    methods: tuple[MethodSpec, ...] | None = Field(None, min_length=1)  # default: the paper's that apply

    @field_validator("methods", mode="before")
    @classmethod
    def _from_names(cls, value: Any) -> Any:
        return value.split(",") if isinstance(value, str) else value

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        require_distinct("methods", (each.name or each.method for each in self.methods or ()))
        return self


@JOBS.register("benchmark_adaptation")
class BenchmarkAdaptation(StudyJob):
    spec_type = BenchmarkSpec

    def default_config(self) -> dict[str, Any]:
        return synthetic_study("benchmark-adaptation-synthetic", continuous=True)

    def plan(self, spec: BenchmarkSpec, store: Store, device: DeviceName) -> Study:
        plan = Plan(spec, store, device)
        methods = spec.methods or [
            MethodSpec(method=name)
            for name in PAPER_METHODS
            if not all(plan.refusal(name, {}, stream) for stream in plan.streams)
        ]
        if not any(each.method == "direct" for each in methods):
            methods = [MethodSpec(method="direct"), *methods]
        rows = [
            Row(
                "Methods",
                each.name or each.method,
                each.method,
                each.settings,
                each.search,
                [*each.settings, *each.search],
            )
            for each in methods
        ]
        return Comparison(spec, plan, rows, choose_row=False).study("benchmark_adaptation", lambda *given: {})
