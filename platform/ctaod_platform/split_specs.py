"""Splits, as configs write them. docs/generalization.md describes them for users."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    field_validator,
    model_validator,
)

from ctaod_core.data.class_maps import NO_MATCH, find_class
from ctaod_core.data.splits import NAMED_SPLITS, SPLIT_GROUPS
from ctaod_core.errors import unknown_name
from ctaod_core.metrics.miss_rate import RULES
from ctaod_core.settings import Settings
from ctaod_platform.specs import Name, OneOrMany, TrainingDatasetSpec, require_distinct
from ctaod_platform.study_specs import DomainSpec


def _as_domain(value: Any) -> Any:
    """A dataset alone is named after its path."""
    dataset = {"path": value} if isinstance(value, str) else value
    if not isinstance(dataset, Mapping) or "dataset" in dataset:
        return value
    path = re.sub(r"\W+", "-", str(dataset.get("path") or "scenes")).strip("-")[-60:].lstrip("-")
    return {
        "name": dataset.get("name", path or "data"),
        "dataset": {k: v for k, v in dataset.items() if k != "name"},
    }


Domains = Annotated[tuple[Annotated[DomainSpec, BeforeValidator(_as_domain)], ...], OneOrMany]


class MissRateSpec(Settings):
    of: str | None = None  # default: person, or else the first class
    rules: str = "citypersons"
    height_scale: float = Field(1, gt=0)  # for small images: heights count so many times for the subsets

    @field_validator("rules")
    @classmethod
    def _exists(cls, name: str) -> str:
        if name not in RULES:
            raise unknown_name("rules", name, RULES)
        return name


class SplitSpec(Settings):
    """A bare string is a named split. One that bears such a name starts from its settings."""

    name: Name
    classes: Annotated[tuple[str, ...], Field(min_length=1), OneOrMany]
    sources: Annotated[tuple[TrainingDatasetSpec, ...], Field(min_length=1), OneOrMany]
    targets: Annotated[Domains, Field(min_length=1)]
    held_out: Domains = ()  # default: the last images of each source
    miss_rate: MissRateSpec = MissRateSpec()
    clip_boxes: bool = True  # the default of its models' setting

    @model_validator(mode="before")
    @classmethod
    def _over_named(cls, value: Any) -> Any:
        if isinstance(value, str):
            if (name := value.strip().lower()) not in NAMED_SPLITS:
                raise unknown_name("split", value, [*NAMED_SPLITS, *SPLIT_GROUPS])
            value = {"name": name}
        return (
            {**NAMED_SPLITS.get(str(value.get("name")), {}), **value} if isinstance(value, Mapping) else value
        )

    @model_validator(mode="after")
    def _valid(self) -> Self:
        require_distinct("targets", (domain.name for domain in (*self.targets, *self.held_out)))
        for domain in (*self.targets, *self.held_out):
            if domain.sequences:
                raise ValueError(f"'{domain.name}': nothing adapts here, so leave `sequences` out")
        if self.miss_rate.of and find_class(self.miss_rate.of, self.classes) == NO_MATCH:
            raise unknown_name("class", self.miss_rate.of, self.classes)
        return self

    @property
    def miss_rate_label(self) -> int:
        return max(find_class(self.miss_rate.of or "person", self.classes), 0)
