"""Studies on splits, as configs write them. docs/generalization.md describes them for users."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StringConstraints,
    model_validator,
)

from ctaod_core.data.splits import SPLIT_GROUPS
from ctaod_core.detectors import ARCHITECTURES
from ctaod_core.detectors.pyramid_detector import settings_type_of
from ctaod_core.generalization.combination import parse_objectives
from ctaod_core.generalization.objectives import OBJECTIVES
from ctaod_core.generalization.objectives.plain import PLAIN
from ctaod_core.settings import Seed, Settings, parse_settings
from ctaod_core.training.settings import TrainingSettings
from ctaod_platform.spaces import Axis, Point, check_space, grid
from ctaod_platform.specs import JobSpec, OneOrMany, RunSettings, require_distinct
from ctaod_platform.split_specs import SplitSpec
from ctaod_platform.study_specs import DomainSpec


def _names_alone(value: Any) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        raise ValueError("list the objectives' names here, and their settings under `settings`")
    return tuple(parse_objectives(value))


ObjectiveNames = Annotated[tuple[str, ...], BeforeValidator(_names_alone)]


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
        require_distinct("splits", (split.name for split in self.splits))
        if "seed" in self.training:
            raise ValueError("training.seed: list the seeds under `seeds`")
        parse_settings(settings_type_of(self.model), self.model, "model")
        parse_settings(TrainingSettings, self.training, "training")
        require_distinct("rows", (row.name for row in self.all_rows()))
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

    def recipe_parts(
        self, row: RowSpec, point: Point, seed: int = 0, clip_boxes: bool = True
    ) -> dict[str, Any]:
        """A row with another architecture takes those of the study's `model` settings that apply to it."""
        values = row.settings | point

        def parsed(kind: type[Settings], base: Mapping[str, Any]) -> Any:
            return parse_settings(kind, {**base, **kind.known(values)}, row.name)

        model_type = settings_type_of(self.model | values)
        return {
            "model": parsed(model_type, {"clip_boxes": clip_boxes, **model_type.known(self.model)}),
            "training": parsed(TrainingSettings, {"sampling": "equal", **self.training, "seed": seed}),
            "objectives": {
                name: parsed(OBJECTIVES[name].settings_type, {}).plain() for name in row.objectives
            },
        }


BASELINE = RowSpec(name=PLAIN)
