"""A stream spec resolved into datasets and the shards that replace their images."""

import functools
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ctaod_core.data.batching import prefetch
from ctaod_core.data.corruptions import CLEAN, MIN_SIDE
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.indexing import dataset_key
from ctaod_core.data.streams import Metric, Segment, sequences
from ctaod_core.errors import InputError
from ctaod_core.hashing import content_key, derive_seed
from ctaod_platform.mirror import on_this_node
from ctaod_platform.stages.datasets import Datasets
from ctaod_platform.stages.shards import Shard, bring_near, plan_shards, read_shard
from ctaod_platform.store import Store
from ctaod_platform.study_specs import DomainSpec, StreamSpec


class Domain(NamedTuple):
    name: str
    column: str  # in tables, where a domain's sequences, its severities or a whole round share one
    dataset: Dataset
    dataset_key: str
    corruption: str | None
    severity: int | None
    shards: tuple[str, ...]  # none for images as they are
    reset: bool
    clean: bool


@dataclass(frozen=True)
class Stream:
    name: str
    key: str
    domains: tuple[Domain, ...]
    metric: Metric

    @property
    def images(self) -> int:
        return sum(len(domain.dataset) for domain in self.domains)

    @property
    def synthetic(self) -> bool:
        return any(domain.dataset.synthetic for domain in self.domains)

    @property
    def corruptions_by_image(self) -> dict[str, set[str | None]]:
        """For each image's digest."""
        found = defaultdict(set)
        for dataset, corruption in {(domain.dataset, domain.corruption) for domain in self.domains}:
            for digest in dataset.table["digest"].to_pylist():
                found[digest].add(corruption)
        return found

    @property
    def frames(self) -> set[tuple[str, str]]:
        return set().union(*map(frames_of, {domain.dataset for domain in self.domains}))

    def description(self) -> dict[str, Any]:
        """For reports, and for people who filter runs."""
        severities = sorted({domain.severity for domain in self.domains if domain.severity})
        return {
            "data": "synthetic" if self.synthetic else "real",
            "domains": ",".join(dict.fromkeys(domain.column for domain in self.domains)),
            "dataset": ",".join(dict.fromkeys(domain.dataset.name for domain in self.domains)),
            "format": ",".join(sorted({domain.dataset.format for domain in self.domains})),
            "images": self.images,
            "severity": ",".join(map(str, severities)) or "none",
            "metric": self.metric,
            "resets": sum(domain.reset for domain in self.domains),
        }

    def segments(self, store: Store, start: int = 0) -> Iterator[Segment]:
        """Each one's files are on this node when it is yielded."""

        def corrupted(shards: Sequence[str]) -> Iterator[bytes]:
            for images in prefetch(lambda name: read_shard(store, name), shards):
                yield from images

        for domain in self.domains[start:]:
            bring_near(store, domain.shards)
            dataset = domain.dataset if domain.shards else on_this_node(domain.dataset)
            replacements = functools.partial(corrupted, domain.shards) if domain.shards else None
            yield Segment(domain.name, dataset, replacements, self.metric, domain.reset)


def frames_of(dataset: Dataset) -> set[tuple[str, str]]:
    """What its images show, whichever rendering of them it has: annotations and id."""
    # Synthetic scenes are named by their streets first, and then by their conditions.
    name = dataset.name.partition(",")[0] if dataset.synthetic else dataset.name
    return {(name, image) for image in dataset.table["id"].to_pylist()}


def is_clean(domain: DomainSpec) -> bool:
    return not domain.corruption and bool(re.fullmatch(rf"({CLEAN}|clear)(-\d+)?", domain.name))


def plan_stream(spec: StreamSpec, datasets: Datasets, classes: Sequence[str]) -> tuple[Stream, list[Shard]]:
    indexed, key_of = functools.cache(datasets.indexed), functools.cache(dataset_key)
    shards_of = functools.cache(_corrupted)
    shards: dict[str, Shard] = {}
    blocks: list[list[Domain]] = []  # what each of the spec's domains expands into
    for domain, dataset_spec in zip(spec.domains, spec.datasets(datasets.resolve), strict=True):
        blocks.append([])
        whole = indexed(datasets.labelled(dataset_spec, "val", classes))
        for sequence, dataset in (
            sequences(whole, domain.sequences) if domain.sequences else {"": whole}
        ).items():
            for step, severity in enumerate(_severities(domain, spec)):
                own = shards_of(dataset, domain.corruption, severity, spec.seed) if severity else []
                shards |= {shard.name: shard for shard in own}
                labels = re.sub(r"[^\w.-]", "_", sequence)[:60], f"s{severity}" * (spec.gradual and bool(own))
                blocks[-1].append(
                    Domain(
                        name="-".join(filter(None, (domain.name, *labels))),
                        column=domain.name,
                        dataset=dataset,
                        dataset_key=key_of(dataset),
                        corruption=domain.corruption,
                        severity=severity,
                        shards=tuple(shard.name for shard in own),
                        reset=step == 0 and (domain.reset or bool(domain.sequences)),
                        clean=is_clean(domain),
                    )
                )
    domains = tuple(_numbered(_in_rounds(blocks, spec)))
    identity = [{**domain._asdict(), "dataset": None} for domain in domains]
    return Stream(spec.name, content_key(identity, spec.metric), domains, spec.metric), list(shards.values())


def _severities(domain: DomainSpec, stream: StreamSpec) -> Sequence[int | None]:
    if not domain.corruption:
        return [None]
    peak = domain.severity or stream.severity
    return [*range(1, peak), *range(peak, 0, -1)] if stream.gradual else [peak]


def _in_rounds(blocks: list[list[Domain]], spec: StreamSpec) -> Iterator[Domain]:
    movable = len(blocks) - blocks[-1][0].clean  # a final clean domain measures forgetting, so it stays last
    for number in range(1, spec.rounds + 1):
        order = blocks[:movable]
        if spec.shuffle:
            random.Random(derive_seed(spec.seed, number)).shuffle(order)
        for block in order + blocks[movable:]:
            yield from (
                domain._replace(column=f"round-{number}") if spec.rounds > 1 else domain for domain in block
            )


def _numbered(domains: Iterator[Domain]) -> Iterator[Domain]:
    taken, repeats = set(), Counter[str]()
    for domain in domains:
        name = domain.name
        while name in taken:
            repeats[domain.name] += 1
            name = f"{domain.name}-{repeats[domain.name] + 1}"
        taken.add(name)
        yield domain._replace(name=name)


def _corrupted(dataset: Dataset, corruption: str, severity: int, seed: int) -> list[Shard]:
    small = (dataset.table["width"].to_numpy() < MIN_SIDE) | (dataset.table["height"].to_numpy() < MIN_SIDE)
    if small.any():
        raise InputError(
            f"{dataset.image_name(small.argmax())}: corruptions need sides of {MIN_SIDE} pixels or more"
        )
    return plan_shards(dataset, corruption, severity, seed)
