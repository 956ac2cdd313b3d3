"""Streams and studies, as configs write them. docs/configs.md describes them for users."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, field_validator, model_validator

from ctaod_core.data.corruptions import CLEAN, CORRUPTIONS
from ctaod_core.data.protocols import NAMED_STREAMS
from ctaod_core.data.streams import Metric
from ctaod_core.errors import unknown_name
from ctaod_core.settings import Seed, Settings
from ctaod_platform.filesystems import is_uri
from ctaod_platform.specs import (
    Attributes,
    DatasetSpec,
    DetectorSpec,
    JobSpec,
    Name,
    OneOrMany,
    Recipe,
    RunSettings,
    Severity,
    WeightsSpec,
    require_distinct,
)


class DomainSpec(Settings):
    """A bare string is a corruption of the stream's dataset, or `clean`. Repeats are numbered: fog-2."""

    name: Name
    dataset: DatasetSpec | None = None
    where: Attributes = Field(default_factory=dict)  # narrows the dataset
    images: str | None = None  # other images for the dataset's labels; relative to its root
    corruption: str | None = None
    severity: Severity | None = None
    reset: bool = False
    sequences: str | None = None  # an attribute: each of its values is a domain, which starts with a reset

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = {"name": value.strip().lower()}
        if isinstance(value, Mapping) and not {"dataset", "corruption", "where", "images"} & set(value):
            return {**value, "corruption": value.get("name")}  # else a `fog` without fog could pass
        return value

    @field_validator("corruption")
    @classmethod
    def _exists(cls, name: str | None) -> str | None:
        if name not in (None, CLEAN, *CORRUPTIONS):
            raise unknown_name("corruption", str(name), (CLEAN, *CORRUPTIONS, *NAMED_STREAMS))
        return None if name == CLEAN else name

    @model_validator(mode="after")
    def _severity_of_something(self) -> Self:
        if self.severity and not self.corruption:
            raise ValueError(f"domain '{self.name}' has a `severity`, so name its `corruption` too")
        return self


class StreamSpec(Settings):
    name: Name
    dataset: DatasetSpec | None = None
    domains: tuple[DomainSpec, ...] = Field(min_length=1)
    severity: Severity = 5
    seed: Seed = 0  # of the corruptions and the shuffling
    metric: Metric = "coco"
    rounds: int = Field(1, ge=1, le=1000)
    shuffle: bool = False
    gradual: bool = False
    # These three replace the study's, so that one study can span datasets.
    detector: DetectorSpec | None = None
    source: Annotated[tuple[DatasetSpec, ...], OneOrMany] = ()
    run: RunSettings = RunSettings()

    @model_validator(mode="before")
    @classmethod
    def _expand_named(cls, values: Any) -> Any:
        domains = values.get("domains") if isinstance(values, Mapping) else None
        if isinstance(domains, str):
            domains = [name for name in domains.split(",") if name.strip()]
        if not isinstance(domains, list | tuple):
            return values
        expanded, seen = [], Counter[str]()
        for entry in domains:
            named = NAMED_STREAMS.get(entry.strip().lower(), {}) if isinstance(entry, str) else {}
            values = _over_defaults(values, named)
            for domain in named.get("domains", [entry]):
                if isinstance(domain, str):
                    seen[name := domain.strip().lower()] += 1
                    domain = {"name": f"{name}-{seen[name]}", "corruption": name} if seen[name] > 1 else name
                expanded.append(domain)
        return {**values, "domains": expanded}

    @model_validator(mode="after")
    def _complete(self) -> Self:
        require_distinct("domains", (domain.name for domain in self.domains))
        if self.dataset is None and not all(domain.dataset for domain in self.domains):
            raise ValueError("give the stream a `dataset`, or give each of its domains one")
        if self.gradual and not any(domain.corruption for domain in self.domains):
            raise ValueError("`gradual` changes the severity of corruptions, and this stream has none")
        return self

    def datasets(self, resolve: Callable[[str], Path]) -> list[DatasetSpec]:
        """One for each domain. `resolve` finds a dataset's path on this machine."""
        found = []
        for domain in self.domains:
            dataset = domain.dataset or self.dataset
            assert dataset is not None
            changes: dict[str, Any] = {"where": dataset.where | domain.where}
            if domain.images and is_uri(domain.images):
                changes["images"] = domain.images
            elif domain.images:
                path = resolve(dataset.path or "")
                changes["images"] = str(
                    (path.parent if path.is_file() else path) / Path(domain.images).expanduser()
                )
            found.append(dataset.model_copy(update=changes))
        return found


def _over_defaults(values: Mapping[str, Any], named: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**named, **values}
    for section in named.keys() & {"dataset", "run"}:
        own = values.get(section)
        if isinstance(own, Settings):
            own = own.model_dump(exclude_unset=True)
        own = {"path": own} if isinstance(own, str) and section == "dataset" else own
        merged[section] = {**named[section], **own} if isinstance(own, Mapping) else own or named[section]
    return merged


class StudySpec(JobSpec):
    detector: DetectorSpec | None = None
    source: Annotated[tuple[DatasetSpec, ...], OneOrMany] = ()
    streams: tuple[StreamSpec, ...] = Field(min_length=1)
    run: RunSettings = RunSettings()

    @model_validator(mode="after")
    def _detectors_for_all(self) -> Self:
        for stream in self.all_streams():
            self.detector_of(stream)
        return self

    def all_streams(self) -> tuple[StreamSpec, ...]:
        return self.streams

    def detector_of(self, stream: StreamSpec) -> Recipe | WeightsSpec:
        if detector := stream.detector or self.detector:
            return detector
        raise ValueError(f"name a `detector`, for the whole study or for stream '{stream.name}'")

    def sources_of(self, stream: StreamSpec) -> tuple[DatasetSpec, ...]:
        """A stream with a detector of its own was trained on something else than the study's source."""
        detector = self.detector_of(stream)
        trained_on = detector.datasets if isinstance(detector, Recipe) else ()
        return stream.source or (stream.detector and trained_on) or self.source or trained_on

    def run_of(self, stream: StreamSpec) -> RunSettings:
        """What the study's `run` sets holds for all its streams."""
        return stream.run.model_copy(update=self.run.model_dump(exclude_unset=True))

    def recipes(self) -> list[Recipe]:
        return [each for each in map(self.detector_of, self.all_streams()) if isinstance(each, Recipe)]

    def training_batches(self) -> set[int]:
        return {recipe.training.batch_size for recipe in self.recipes()}

    def all_datasets(self, resolve: Callable[[str], Path]) -> Iterator[DatasetSpec]:
        for stream in self.all_streams():
            yield from stream.datasets(resolve)
            yield from self.sources_of(stream)
        for recipe in self.recipes():
            yield from (*recipe.datasets, *recipe.held_out)


Validation = Annotated[
    Annotated[Literal["spare", "oracle"], Tag("<rule>")]
    | Annotated[Annotated[tuple[StreamSpec, ...], Field(min_length=1), OneOrMany], Tag("<streams>")],
    Discriminator(lambda value: "<rule>" if isinstance(value, str) else "<streams>"),
]


class SelectingSpec(StudySpec):
    """A study that chooses among settings."""

    validation: Validation = "spare"
    prune: float | None = Field(None, ge=0, le=1)  # how far under the best baseline's mAP a trial may fall
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1), OneOrMany] = (0,)

    def all_streams(self) -> tuple[StreamSpec, ...]:
        return self.streams + (() if isinstance(self.validation, str) else self.validation)
