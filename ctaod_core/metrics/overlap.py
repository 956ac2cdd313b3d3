"""Which boxes overlap, for whole datasets at once."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_PAIRS_AT_ONCE = 2**20


class Overlaps(NamedTuple):
    first: NDArray[np.int64]  # ascending
    second: NDArray[np.int64]
    iou: NDArray[np.float64]
    share: NDArray[np.float64]  # of the first box that the second covers


def box_area(xyxy: NDArray[Any]) -> NDArray[np.float64]:
    return (xyxy[:, 2] - xyxy[:, 0]) * (xyxy[:, 3] - xyxy[:, 1])


def overlaps(
    first: NDArray[Any], first_image: NDArray[np.int64], second: NDArray[Any], second_image: NDArray[np.int64]
) -> Overlaps:
    """Each pair of boxes of one image that intersect. `second_image` is sorted."""
    first, second = np.asarray(first, np.float64), np.asarray(second, np.float64)
    start = np.searchsorted(second_image, first_image)
    counts = np.searchsorted(second_image, first_image, side="right") - start
    cuts = np.searchsorted(counts.cumsum(), np.arange(_PAIRS_AT_ONCE, counts.sum(), _PAIRS_AT_ONCE))
    found = []
    for chunk in np.split(np.arange(len(first)), cuts):
        own = counts[chunk]
        a = np.repeat(chunk, own)
        b = start[a] + np.arange(len(a)) - np.repeat(own.cumsum() - own, own)
        sides = np.minimum(first[a, 2:], second[b, 2:]) - np.maximum(first[a, :2], second[b, :2])
        touching = sides.min(1) > 0
        found.append((a[touching], b[touching], sides[touching].prod(1)))
    a, b, shared = map(np.concatenate, zip(*found, strict=True))
    area = box_area(first)[a]
    return Overlaps(a, b, shared / (area + box_area(second)[b] - shared), shared / area)
