"""A stream spec resolved into datasets and the shards that replace their images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ctaod_core.data.batching import prefetch
from ctaod_core.data.corruptions import MIN_SIDE
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.indexing import dataset_key
from ctaod_core.data.streams import Segment
from ctaod_core.errors import InputError
from ctaod_core.hashing import content_key
from ctaod_platform.specs import DatasetSpec, StreamSpec
from ctaod_platform.stages.datasets import Datasets
from ctaod_platform.stages.shards import Shard, plan_shards, read_shard
from ctaod_platform.store import Store


class Domain(NamedTuple):
    name: str
    dataset: Dataset
    shards: tuple[str, ...]  # none for images as they are

    def segment(self, store: Store) -> Segment:
        def corrupted() -> Iterator[bytes]:
            for images in prefetch(lambda name: read_shard(store, name), self.shards):
                yield from images

        return Segment(self.name, self.dataset, corrupted if self.shards else None)


@dataclass(frozen=True)
class Stream:
    name: str
    key: str
    domains: tuple[Domain, ...]
    description: dict[str, str]  # for people who filter runs

    @property
    def images(self) -> int:
        return sum(len(domain.dataset) for domain in self.domains)

    @property
    def synthetic(self) -> bool:
        return any(domain.dataset.synthetic for domain in self.domains)


def domain_datasets(spec: StreamSpec) -> list[DatasetSpec]:
    return [dataset for domain in spec.domains if (dataset := domain.dataset or spec.dataset)]


def plan_stream(spec: StreamSpec, datasets: Datasets, classes: Sequence[str]) -> tuple[Stream, list[Shard]]:
    domains, shards, identity, severities = [], [], [], set()
    prepared: dict[Dataset, tuple[Dataset, str]] = {}
    for domain, dataset_spec in zip(spec.domains, domain_datasets(spec), strict=True):
        labelled = datasets.labelled(dataset_spec, "val", classes)
        if labelled not in prepared:
            indexed = datasets.indexed(labelled)
            prepared[labelled] = indexed, dataset_key(indexed)
        dataset, key = prepared[labelled]
        own: list[Shard] = []
        if domain.corruption:
            _require_corruptible(dataset)
            severities.add(severity := domain.severity or spec.severity)
            own = plan_shards(dataset, domain.corruption, severity, spec.seed)
        domains.append(Domain(domain.name, dataset, tuple(shard.name for shard in own)))
        identity.append((domain.name, key, domains[-1].shards))
        shards += own
    description = {
        "domains": ",".join(domain.name for domain in domains),
        "dataset": ",".join(dict.fromkeys(domain.dataset.name for domain in domains)),
        "severity": ",".join(map(str, sorted(severities))) or "none",
    }
    return Stream(spec.name, content_key(identity), tuple(domains), description), shards


def _require_corruptible(dataset: Dataset) -> None:
    small = (dataset.table["width"].to_numpy() < MIN_SIDE) | (dataset.table["height"].to_numpy() < MIN_SIDE)
    if small.any():
        raise InputError(
            f"{dataset.image_name(small.argmax())}: corruptions need sides of {MIN_SIDE} pixels or more"
        )
