"""Corrupted images, cached as PNG in Parquet shards. Building one imports no PyTorch."""

from dataclasses import dataclass

import pyarrow as pa

from ctaod_core.data.corruptions import corrupt
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.indexing import images_key
from ctaod_platform.stages import stage_key
from ctaod_platform.store import Store

SHARD_IMAGES = 50  # fixed, so that runs with different limits share their first shards


@dataclass(frozen=True)
class Shard:
    name: str  # in the store
    images: Dataset
    corruption: str
    severity: int
    seed: int

    def build(self, store: Store) -> None:
        encoded = [
            corrupt(
                self.images.image(row),
                self.images.value("id", row),
                self.corruption,
                self.severity,
                self.seed,
            )
            for row in range(len(self.images))
        ]
        table = pa.table({"id": self.images.table["id"], "png": pa.array(encoded, pa.large_binary())})
        store.write_table(self.name, table, compress=False)


def plan_shards(dataset: Dataset, corruption: str, severity: int, seed: int) -> list[Shard]:
    shards = []
    for start in range(0, len(dataset), SHARD_IMAGES):
        images = dataset.take(range(start, min(start + SHARD_IMAGES, len(dataset))))
        key = stage_key("shard", images_key(images), corruption, severity, seed)
        shards.append(Shard(f"shards/{key}.parquet", images, corruption, severity, seed))
    return shards


def read_shard(store: Store, name: str) -> list[bytes]:
    return list(store.read_table(name)["png"].to_pylist())
