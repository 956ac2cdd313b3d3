"""Detections on a dataset."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Predictions(NamedTuple):
    """Flat arrays, in pixels of the original images."""

    image: NDArray[np.int64]  # row of the dataset
    xyxy: NDArray[np.floating]
    label: NDArray[np.int64]  # index into the dataset's classes
    score: NDArray[np.floating]

    @classmethod
    def join(cls, parts: Sequence["Predictions"]) -> "Predictions":
        return cls._make(np.concatenate(fields) for fields in zip(*parts, strict=True))

    def select(self, index: NDArray[Any]) -> "Predictions":
        return Predictions._make(field[index] for field in self)

    def best_first(self) -> "Predictions":
        """Ties stay in the order of their images, and then as they were."""
        return self.select(np.lexsort((self.image, -self.score)))


def to_xywh(xyxy: NDArray[Any]) -> NDArray[np.float64]:
    xyxy = xyxy.astype(np.float64)
    sides = xyxy[:, 2:] - xyxy[:, :2]
    # (x + w) - x is not always w, which would flip an IoU that lies exactly on a threshold.
    written = sides.round(6)
    return np.hstack([xyxy[:, :2], np.where(abs(sides - written) < 1e-11, written, sides)])
