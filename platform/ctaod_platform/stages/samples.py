"""What reports need of the datasets, kept in the store: the annotations, and a few images."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from ctaod_platform.mirror import on_this_node
from ctaod_platform.stages.shards import SHARD_IMAGES, Shard, read_shard
from ctaod_platform.stages.streams import Stream
from ctaod_platform.store import Store

_MOST_SAMPLES, _LONGEST_SIDE = 48, 640
_OBJECTS_WANTED = 6  # enough to compare, and few enough to tell apart


def kept_truth(stream: Stream, store: Store) -> list[str]:
    """Each domain's file of annotations, written if the store lacks it."""
    names = [f"truth/{domain.dataset_key}.parquet" for domain in stream.domains]
    for name, dataset in dict(zip(names, (domain.dataset for domain in stream.domains), strict=True)).items():
        if not store.exists(name):
            store.write_table(name, dataset.with_columns(encoded=[None] * len(dataset)).to_table())
    return names


def samples_of(streams: Sequence[Stream], shards: Mapping[str, Shard], store: Store) -> list[dict[str, Any]]:
    return list(
        islice((each for stream in streams for each in _samples(stream, shards, store)), _MOST_SAMPLES)
    )


def _samples(stream: Stream, shards: Mapping[str, Shard], store: Store) -> Iterator[dict[str, Any]]:
    """From each domain's last quarter, when a method has had time to adapt. Detections have no say."""
    for position in {domain.column: n for n, domain in enumerate(stream.domains)}.values():
        domain = stream.domains[position]
        dataset, first = domain.dataset, len(domain.dataset) * 3 // 4
        counts = np.bincount(dataset.objects.image[~dataset.objects.ignore], minlength=len(dataset))
        row = len(dataset) - 1 - int(abs(counts[first:] - _OBJECTS_WANTED)[::-1].argmin())
        shard, place = divmod(row, SHARD_IMAGES)
        encoded = None
        if domain.shards:
            shards[name := domain.shards[shard]].build(store)  # it may have been pruned since the trials
            encoded = read_shard(store, name)[place]
        image = dataset.image(row, encoded or on_this_node(dataset.take([row])).encoded(0))
        width, height = image.size
        image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        image.save(jpeg := io.BytesIO(), "JPEG", quality=85)
        objects = dataset.objects_of(row)
        objects = objects.select(~objects.ignore)
        yield {
            "stream": stream.name,
            "domain": domain.name,
            "position": position,
            "row": row,
            "image": dataset.value("id", row),
            "width": width,
            "height": height,
            "jpeg": base64.b64encode(jpeg.getvalue()).decode(),
            "classes": dataset.classes,
            "objects": [
                [*xyxy, dataset.classes[label]]
                for xyxy, label in zip(objects.xyxy.round(1).tolist(), objects.label, strict=True)
            ],
        }
