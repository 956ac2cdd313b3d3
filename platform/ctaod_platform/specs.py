"""Datasets, detectors and resources, as configs write them. docs/configs.md describes them for users."""

import os
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    PositiveInt,
    StringConstraints,
    Tag,
    field_validator,
    model_validator,
)

from ctaod_core.data.class_maps.coco_names import COCO_CLASSES
from ctaod_core.data.scenes import SceneSettings
from ctaod_core.detectors.faster_rcnn import FasterRcnnSettings
from ctaod_core.detectors.pyramid_detector import ModelSettings
from ctaod_core.generalization.combination import Objectives
from ctaod_core.runtime import DeviceName, Precision
from ctaod_core.settings import Settings
from ctaod_core.training.settings import TrainingSettings

# Names become MLflow keys and table cells, so they hold nothing that either would have to escape.
Name = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$", max_length=80)]
Severity = Annotated[int, Field(ge=1, le=5)]


OneOrMany = BeforeValidator(
    lambda value: value if isinstance(value, list | tuple) else [] if value is None else [value]
)
Attributes = dict[str, Annotated[tuple[str, ...], OneOrMany]]  # of frames, with the values that each may have


def require_distinct(kind: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"two {kind} are named '{name}'; give each its own `name`")


class DatasetSpec(Settings):
    """A dataset on disk or synthetic scenes. A bare string is a path."""

    path: str | None = None
    scenes: SceneSettings | None = None
    format: str | None = None
    split: str | None = None  # default: train for a source, val for a stream
    images: str | None = None
    skip: int = Field(0, ge=0)
    limit: PositiveInt | None = None
    where: Attributes = Field(default_factory=dict)
    class_map: dict[str, str] | str | None = None  # entries, a named map, or a YAML file

    @field_validator("class_map", mode="before")
    @classmethod
    def _numbers_are_names(cls, entries: Any) -> Any:
        return (
            {str(name): target for name, target in entries.items()}
            if isinstance(entries, Mapping)
            else entries
        )

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.path is None) == (self.scenes is None):
            raise ValueError("a dataset has either `path` or `scenes`")
        return self


class TrainingDatasetSpec(DatasetSpec):
    repeat: int = Field(1, ge=1, le=1000)  # times per epoch


class WeightsSpec(Settings):
    """A trained detector. A bare string is its name or path."""

    weights: str
    classes: tuple[str, ...] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"weights": value} if isinstance(value, str) else value


class Recipe(Settings):
    """A detector to train, unless the store has it."""

    classes: tuple[str, ...] = Field(min_length=1)
    datasets: tuple[TrainingDatasetSpec, ...] = Field(min_length=1)
    held_out: Annotated[tuple[DatasetSpec, ...], OneOrMany] = ()  # on which checkpoints are scored
    model: ModelSettings = FasterRcnnSettings()
    training: TrainingSettings = TrainingSettings()
    objectives: Objectives = Field(default_factory=dict)

    @field_validator("classes", mode="before")
    @classmethod
    def _cocos_by_name(cls, classes: Any) -> Any:
        return COCO_CLASSES if classes == "coco" else classes

    @model_validator(mode="after")
    def _something_to_score_on(self) -> Self:
        if self.training.scored_checkpoints > 1 and not self.held_out:
            raise ValueError("training.scored_checkpoints needs `held_out` datasets to choose one on")
        return self


DetectorSpec = Annotated[
    Annotated[WeightsSpec, Tag("<weights>")] | Annotated[Recipe, Tag("<recipe>")],
    Discriminator(
        lambda value: (
            "<recipe>"
            if isinstance(value, Recipe) or (isinstance(value, Mapping) and "weights" not in value)
            else "<weights>"
        )
    ),
]


class RunSettings(Settings):
    """How a stream is fed to a detector."""

    short_side: int | None = Field(None, ge=32, le=4096)  # default: the detector's
    long_side: int | None = Field(None, ge=32, le=8192)  # its cap; default: 5/3 of the short side
    batch_size: int = Field(4, ge=1, le=1024)
    precision: Precision = "auto"


class Resources(Settings):
    """Where work runs. What decides a trial's speed is part of its identity; training's resources are not."""

    device: DeviceName = "auto"
    cpus_per_trial: PositiveInt | None = None  # default: 1, or up to 4 beside a GPU
    gpus_per_trial: float = Field(1, gt=0, le=1)
    training_workers: PositiveInt | None = (
        None  # default: its share of all that fit, if that divides the batch
    )
    checkpoint_steps: PositiveInt = 500  # of a training
    checkpoint_seconds: float = Field(300, ge=0)  # of a trial
    wait_seconds: float = Field(1800, ge=0)  # for nodes that are not there
    compile: bool | None = None  # default: on a GPU, for a run that is long enough


class JobSpec(Settings):
    name: Name
    data_root: str = Field(default_factory=lambda: os.environ.get("CTAOD_DATA", "."))
    resources: Resources = Resources()

    @abstractmethod
    def training_batches(self) -> set[int]:
        """The batch sizes of the models that it trains."""
