"""Change one thing at a time in `align`: what to update, the loss terms, and r (Tables 3 to 5)."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from ctaod_core.adaptation.methods.align import AlignSettings
from ctaod_core.runtime import DeviceName
from ctaod_platform.comparison import Comparison, Row
from ctaod_platform.jobs import JOBS, StudyJob
from ctaod_platform.plan import Plan
from ctaod_platform.spaces import Grid, checked_space
from ctaod_platform.specs import OneOrMany
from ctaod_platform.store import Store
from ctaod_platform.study import Study
from ctaod_platform.study_specs import SelectingSpec
from ctaod_platform.synthetic import synthetic_study

_LOSSES: dict[str, tuple[str, dict[str, Any]]] = {
    "image": ("image", {"object_loss": False}),
    "unweighted": ("image and object, unweighted", {"object_loss": True, "class_weight": "none"}),
    "weighted": ("image and object, class-weighted", {"object_loss": True}),
}
_SHOWN = ("update", "r", "object_loss", "class_weight")


class SweepAdaptorSpec(SelectingSpec):
    update: Annotated[tuple[Literal["backbone", "norms", "adaptors"], ...], OneOrMany] = (
        "backbone",
        "norms",
        "adaptors",
    )
    losses: Annotated[tuple[Literal["image", "unweighted", "weighted"], ...], OneOrMany] = (
        "image",
        "unweighted",
        "weighted",
    )
    r: Annotated[tuple[PositiveInt, ...], OneOrMany] = (1, 2, 4, 8, 16, 32, 64)
    method: dict[str, Any] = Field(default_factory=dict)  # what each row leaves as it is
    search: Grid = Field(default_factory=dict)  # chosen for each row on its own, such as the learning rate
    tolerance: float = Field(0.005, ge=0, le=1)  # of mAP, for the recommendation

    @model_validator(mode="after")
    def _valid(self) -> Self:
        if not (self.update or self.losses or self.r):
            raise ValueError("`update`, `losses` and `r` are all empty, which leaves nothing to run")
        for name in self.search.keys() & set(_SHOWN):
            raise ValueError(
                f"search.{name}: the rows set this; list its values under `update`, `losses` or `r`"
            )
        checked_space("align", self.run, self.method, self.search, AlignSettings.model_fields, "method")
        return self


@JOBS.register("sweep_adaptor")
class SweepAdaptor(StudyJob):
    spec_type = SweepAdaptorSpec

    def default_config(self) -> dict[str, Any]:
        return {**synthetic_study("sweep-adaptor-synthetic", validation=True), "r": [2, 8, 32]}

    def plan(self, spec: SweepAdaptorSpec, store: Store, device: DeviceName) -> Study:
        changes = [
            *(("What to update", each, {"update": each}) for each in dict.fromkeys(spec.update)),
            *(("Loss terms", *_LOSSES[each]) for each in dict.fromkeys(spec.losses)),
            *(
                ("Reduction ratio", f"r={each}", {"update": "adaptors", "r": each})
                for each in dict.fromkeys(spec.r)
            ),
        ]
        rows = [
            Row(table, name, "align", spec.method | own, spec.search, [*_SHOWN, *spec.search])
            for table, name, own in changes
        ]
        return Comparison(spec, Plan(spec, store, device), rows, choose_row=True).study(
            "sweep_adaptor",
            lambda comparison, search: {"recommended": comparison.best_row(search, spec.tolerance)},
        )
