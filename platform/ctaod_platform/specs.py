"""The typed parts that every study is written in. docs/configs.md describes them for users."""

import os
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    Discriminator,
    Field,
    PositiveInt,
    StringConstraints,
    Tag,
    field_validator,
    model_validator,
)

from ctaod_core.data.corruptions import CLEAN, CORRUPTIONS, NAMED_STREAMS
from ctaod_core.data.scenes import SceneSettings
from ctaod_core.detectors.faster_rcnn import FasterRcnnSettings
from ctaod_core.errors import unknown_name
from ctaod_core.runtime import DeviceName, Precision
from ctaod_core.settings import Seed, Settings
from ctaod_core.training.settings import TrainingSettings

# Names become MLflow keys and table cells, so they hold nothing that either would have to escape.
Name = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$", max_length=80)]
Severity = Annotated[int, Field(ge=1, le=5)]


def _require_distinct(kind: str, names: list[str]) -> None:
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"two {kind}s are named '{repeated}'; give each its own `name`")


class DatasetSpec(Settings):
    """A dataset on disk or synthetic scenes. A bare string is a path."""

    path: str | None = None
    scenes: SceneSettings | None = None
    format: str | None = None
    split: str | None = None  # default: train for a source, val for a stream
    images: str | None = None
    skip: int = Field(0, ge=0)
    limit: PositiveInt | None = None
    where: dict[str, tuple[str, ...]] = Field(
        default_factory=dict
    )  # frame attributes and their allowed values
    class_map: dict[str, str] | str | None = None  # entries, a named map, or a YAML file

    @field_validator("where", mode="before")
    @classmethod
    def _one_value_or_many(cls, wanted: Any) -> Any:
        if not isinstance(wanted, Mapping):
            return wanted
        return {
            name: values if isinstance(values, list | tuple) else [values] for name, values in wanted.items()
        }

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


class DomainSpec(Settings):
    """A bare string is a corruption of the stream's dataset, or `clean`. Repeats are numbered: fog-2."""

    name: Name
    dataset: DatasetSpec | None = None
    corruption: str | None = None
    severity: Severity | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = {"name": value.strip().lower()}
        if isinstance(value, Mapping) and not {"dataset", "corruption"} & value.keys():
            return {**value, "corruption": value.get("name")}  # else a `fog` without fog could pass
        return value

    @field_validator("corruption")
    @classmethod
    def _exists(cls, name: str | None) -> str | None:
        if name not in (None, CLEAN, *CORRUPTIONS):
            raise unknown_name("corruption", str(name), (CLEAN, *CORRUPTIONS, *NAMED_STREAMS))
        return None if name == CLEAN else name


class StreamSpec(Settings):
    name: Name
    dataset: DatasetSpec | None = None
    domains: tuple[DomainSpec, ...] = Field(min_length=1)
    severity: Severity = 5
    seed: Seed = 0  # of the corruptions

    @field_validator("domains", mode="before")
    @classmethod
    def _expand_named(cls, domains: Any) -> Any:
        if isinstance(domains, str):
            domains = [name.strip() for name in domains.split(",") if name.strip()]
        if not isinstance(domains, list | tuple):
            return domains
        named = (
            NAMED_STREAMS.get(each.lower(), [each]) if isinstance(each, str) else [each] for each in domains
        )
        expanded, seen = [], Counter[str]()
        for domain in (domain for group in named for domain in group):
            if isinstance(domain, str):
                seen[name := domain.strip().lower()] += 1
                domain = {"name": f"{name}-{seen[name]}", "corruption": name} if seen[name] > 1 else name
            expanded.append(domain)
        return expanded

    @model_validator(mode="after")
    def _complete(self) -> Self:
        _require_distinct("domain", [domain.name for domain in self.domains])
        if self.dataset is None and not all(domain.dataset for domain in self.domains):
            raise ValueError("give the stream a `dataset`, or give each of its domains one")
        return self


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
    model: FasterRcnnSettings = FasterRcnnSettings()
    training: TrainingSettings = TrainingSettings()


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
    batch_size: int = Field(4, ge=1, le=1024)
    precision: Precision = "auto"


class Resources(Settings):
    """Where work runs. What decides a trial's speed is part of its identity; training's resources are not."""

    device: DeviceName = "auto"
    cpus_per_trial: PositiveInt | None = None  # default: 1, or up to 4 beside a GPU
    gpus_per_trial: float = Field(1, gt=0, le=1)
    training_workers: PositiveInt | None = None  # default: as many as fit and divide the batch
    checkpoint_steps: PositiveInt = 500
    compile: bool | None = None  # default: on a GPU


class StudySpec(Settings):
    name: Name
    data_root: str = Field(default_factory=lambda: os.environ.get("CTAOD_DATA", "."))
    detector: DetectorSpec
    streams: tuple[StreamSpec, ...] = Field(min_length=1)
    run: RunSettings = RunSettings()
    resources: Resources = Resources()

    @model_validator(mode="after")
    def _distinct_streams(self) -> Self:
        _require_distinct("stream", [stream.name for stream in self.streams])
        return self
