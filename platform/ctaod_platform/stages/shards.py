"""Corrupted images, cached as PNG in Parquet shards. Building one imports no PyTorch."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa

from ctaod_core.data.corruptions import corrupt
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.indexing import images_key
from ctaod_platform.filesystems import cache_directory, replacing
from ctaod_platform.mirror import on_this_node
from ctaod_platform.seals import is_intact
from ctaod_platform.stages import stage_key
from ctaod_platform.store import Store, parquet_table

SHARD_IMAGES = 50  # fixed, so that runs with different limits share their first shards
_KEPT_BYTES = 64 * 2**30  # on each node, of a remote store's: COCO-C takes about 45 GB
_FETCHING_THREADS = 8


@dataclass(frozen=True)
class Shard:
    name: str  # in the store
    images: Dataset
    corruption: str
    severity: int
    seed: int

    def build(self, store: Store) -> None:
        if store.exists(self.name):  # by another job
            return
        images = on_this_node(self.images)
        encoded = [
            corrupt(
                images.image(row),
                images.value("id", row),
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
    try:
        data = b"" if store.is_local else (cache_directory() / name).read_bytes()
    except FileNotFoundError:
        data = b""
    return list(parquet_table(data if is_intact(name, data) else store.read(name))["png"].to_pylist())


def bring_near(store: Store, names: Sequence[str]) -> None:
    """Copies a remote store's shards to this node, so that the network has no part in a trial's FPS."""

    def fetch(name: str) -> None:
        try:
            os.utime(cache_directory() / name)
        except FileNotFoundError:
            data = store.read(name)
            with suppress(OSError), replacing(cache_directory() / name) as partial:  # the store still has it
                partial.write_bytes(data)

    if store.is_local or not names:
        return
    with ThreadPoolExecutor(_FETCHING_THREADS) as pool:
        list(pool.map(fetch, names))
    with suppress(FileNotFoundError):  # another trial is tidying too
        kept = {path: path.stat() for path in (cache_directory() / "shards").glob("*.parquet")}
        room = _KEPT_BYTES
        for path in sorted(kept, key=lambda each: -kept[each].st_mtime):
            if (room := room - kept[path].st_size) < 0:
                path.unlink()
