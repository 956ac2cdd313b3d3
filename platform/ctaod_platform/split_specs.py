"""Splits and the studies on them, as configs write them. docs/generalization.md describes them for users."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StringConstraints,
    field_validator,
    model_validator,
)

from ctaod_core.data.class_maps import NO_MATCH, find_class
from ctaod_core.data.splits import NAMED_SPLITS, SPLIT_GROUPS
from ctaod_core.detectors import ARCHITECTURES
from ctaod_core.detectors.pyramid_detector import settings_type_of
from ctaod_core.errors import unknown_name
from ctaod_core.generalization.combination import parse_objectives
from ctaod_core.generalization.objectives import OBJECTIVES
from ctaod_core.generalization.objectives.plain import PLAIN
from ctaod_core.metrics.miss_rate import RULES
from ctaod_core.settings import Seed, Settings, parse_settings
from ctaod_core.training.settings import TrainingSettings
from ctaod_platform.spaces import Axis, Point, check_space, grid
from ctaod_platform.specs import JobSpec, Name, OneOrMany, RunSettings, TrainingDatasetSpec
from ctaod_platform.study_specs import DomainSpec


def _require_distinct(kind: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"two {kind} are named '{name}'; give each its own `name`")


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


def _names_alone(value: Any) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        raise ValueError("list the objectives' names here, and their settings under `settings`")
    return tuple(parse_objectives(value))


ObjectiveNames = Annotated[tuple[str, ...], BeforeValidator(_names_alone)]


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
        _require_distinct("targets", (domain.name for domain in (*self.targets, *self.held_out)))
        for domain in (*self.targets, *self.held_out):
            if domain.sequences:
                raise ValueError(f"'{domain.name}': nothing adapts here, so leave `sequences` out")
        if self.miss_rate.of and find_class(self.miss_rate.of, self.classes) == NO_MATCH:
            raise unknown_name("class", self.miss_rate.of, self.classes)
        return self

    @property
    def miss_rate_label(self) -> int:
        return max(find_class(self.miss_rate.of or "person", self.classes), 0)


class RowSpec(Settings):
    """One way to train. A bare string is an architecture, objectives, or both: `retinanet+corruption`."""

    name: Annotated[str, StringConstraints(pattern=r"^\w[\w.+-]*$", max_length=80)]
    objectives: ObjectiveNames = ()
    # Of its objectives, the model or the training.
    settings: dict[str, Any] = Field(default_factory=dict)
    search: dict[str, Axis] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        value = {"name": value.replace(" ", "").lower()} if isinstance(value, str) else value
        if not isinstance(value, Mapping) or "name" not in value:
            return value
        parts, own = str(value["name"]).split("+"), value.get("settings") or {}
        named = next(({"architecture": part} for part in parts if part in ARCHITECTURES.names()), {})
        objectives = [part for part in parts if part not in named.values()]
        return {
            "objectives": objectives,
            **value,
            "settings": {**named, **own} if isinstance(own, Mapping) else own,
        }


def _expanded(splits: Any) -> Any:
    splits = splits.split(",") if isinstance(splits, str) else splits
    if not isinstance(splits, list | tuple):
        return [splits]
    groups = (
        SPLIT_GROUPS.get(each.strip().lower(), [each]) if isinstance(each, str) else [each] for each in splits
    )
    return [split for group in groups for split in group]


def _corruptions(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, (DomainSpec.model_validate(name).corruption for name in names))))


class SplitStudySpec(JobSpec):
    splits: Annotated[tuple[SplitSpec, ...], Field(min_length=1), BeforeValidator(_expanded)]
    model: dict[str, Any] = Field(default_factory=dict)
    training: dict[str, Any] = Field(default_factory=dict)
    run: RunSettings = RunSettings()
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1), OneOrMany] = (0, 1, 2)
    validation: Literal["held-out", "oracle"] = "held-out"
    held_out_share: float = Field(0.1, gt=0, le=0.5)
    held_out_corruptions: Annotated[tuple[str, ...], OneOrMany, AfterValidator(_corruptions)] = ()

    @abstractmethod
    def all_rows(self) -> tuple[RowSpec, ...]:
        """The first is the baseline that the others are compared with."""

    @model_validator(mode="after")
    def _valid(self) -> Self:
        _require_distinct("splits", (split.name for split in self.splits))
        if "seed" in self.training:
            raise ValueError("training.seed: list the seeds under `seeds`")
        parse_settings(settings_type_of(self.model), self.model, "model")
        parse_settings(TrainingSettings, self.training, "training")
        _require_distinct("rows", (row.name for row in self.all_rows()))
        for row in self.all_rows():
            check_space(row.settings, row.search, self.fields_of(row), f"{row.name}: settings")
            for point in grid(row.search):
                self.recipe_parts(row, point)
        return self

    def training_batches(self) -> set[int]:
        return {
            self.recipe_parts(row, point)["training"].batch_size
            for row in self.all_rows()
            for point in grid(row.search)
        }

    def fields_of(self, row: RowSpec) -> dict[str, Any]:
        """Every setting that this row can fix or search."""
        kinds: list[type[Settings]] = [TrainingSettings, settings_type_of(self.model | row.settings)]
        kinds += [OBJECTIVES[name].settings_type for name in row.objectives]
        return {name: field for kind in kinds for name, field in kind.model_fields.items() if name != "seed"}

    def recipe_parts(self, row: RowSpec, point: Point, seed: int = 0) -> dict[str, Any]:
        """A row with another architecture takes those of the study's `model` settings that apply to it."""
        values = row.settings | point

        def parsed(kind: type[Settings], base: Mapping[str, Any]) -> Any:
            return parse_settings(kind, {**base, **kind.known(values)}, row.name)

        model_type = settings_type_of(self.model | values)
        return {
            "model": parsed(model_type, model_type.known(self.model)),
            "training": parsed(TrainingSettings, {"sampling": "equal", **self.training, "seed": seed}),
            "objectives": {
                name: parsed(OBJECTIVES[name].settings_type, {}).plain() for name in row.objectives
            },
        }


BASELINE = RowSpec(name=PLAIN)
