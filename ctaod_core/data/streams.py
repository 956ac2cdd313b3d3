"""A stream is an ordered list of named segments. Batches never span two of them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import batched, islice
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ctaod_core.data.batching import pad_images, prefetch
from ctaod_core.data.corruptions import corrupt
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.images import Sides
from ctaod_core.data.records import Images
from ctaod_core.errors import InputError

Metric = Literal["coco", "voc"]  # under `voc`, a score's `mAP` is VOC's AP50


@dataclass(frozen=True)
class Segment:
    """One domain. `replacements` yields an encoded image for each row, in place of the dataset's own."""

    name: str
    dataset: Dataset
    replacements: Callable[[], Iterable[bytes]] | None = None
    metric: Metric = "coco"
    reset: bool = False  # the method starts this segment from the source model

    def encoded_images(self) -> Iterable[bytes]:
        if self.replacements is not None:
            return self.replacements()
        return map(self.dataset.encoded, range(len(self.dataset)))


class Batch(NamedTuple):
    rows: list[int]
    images: Images
    scales: NDArray[np.float64]  # (B, 4): original xyxy times this is resized xyxy


def corrupted_segment(dataset: Dataset, corruption: str, severity: int = 5, seed: int = 0) -> Segment:
    """A segment that is corrupted now and held in memory."""
    encoded = [
        corrupt(dataset.image(row), dataset.value("id", row), corruption, severity, seed)
        for row in range(len(dataset))
    ]
    return Segment(corruption, dataset, lambda: encoded)


def sequences(dataset: Dataset, attribute: str) -> dict[str, Dataset]:
    """The frames that share each value of an attribute, such as `video`."""
    rows: dict[str, list[int]] = {}
    for row, attributes in enumerate(dataset.table["attributes"].to_pylist()):
        if (value := dict(attributes or ()).get(attribute.lower())) is None:
            raise InputError(
                f"{dataset.name}: image {dataset.value('id', row)} has no attribute '{attribute}'"
            )
        rows.setdefault(value, []).append(row)
    return {value: dataset.take(own) for value, own in rows.items()}


def batch_of(rows: list[int], images: Iterable[Image.Image], sides: Sides, pinned: bool = False) -> Batch:
    resized, scales = [], []
    for image in images:
        height, width = sides.of(image.height, image.width)
        resized.append(image.resize((width, height), Image.Resampling.BILINEAR))
        scales.append([width / image.width, height / image.height] * 2)
    return Batch(rows, pad_images(resized, pinned=pinned), np.array(scales))


def read_batches(
    segment: Segment,
    batch_size: int,
    short_side: int,
    long_side: int | None = None,
    is_square: bool = False,
    *,
    start: int = 0,
    pinned: bool = False,
) -> Iterator[Batch]:
    def prepare(group: tuple[tuple[int, bytes], ...]) -> Batch:
        images = (segment.dataset.image(row, encoded) for row, encoded in group)
        return batch_of([row for row, _ in group], images, Sides(short_side, long_side, is_square), pinned)

    numbered = zip(range(len(segment.dataset)), segment.encoded_images(), strict=True)
    return prefetch(prepare, batched(islice(numbered, start, None), batch_size))
