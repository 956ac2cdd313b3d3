"""Letting layers deep in a backbone see which cells are padding, and hand back what they measure."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ctaod_core.data.records import Images

_STRIDES = (1, 2, 4, 8, 16, 32)


class Taps:
    """Shared by a method and its layers. Outside `listening`, `images` is None.

    A detector may run its backbone again to find more boxes. Methods learn from the first pass.
    """

    def __init__(self) -> None:
        self.images: Images | None = None
        self.found: list[Any] = []

    @contextmanager
    def listening(self, images: Images) -> Iterator[list[Any]]:
        self.images, self.found = images, []
        try:
            yield self.found
        finally:
            self.images, self.found = None, []


def stride_of(cells: int, images: Images) -> int:
    """Of a map with this many cells. A batch's sides are multiples of the coarsest stride."""
    height, width = images.pixels.shape[2:]
    for stride in _STRIDES:
        if cells * stride**2 == height * width:
            return stride
    raise ValueError(f"a map of {cells} cells is no whole fraction of a {width}x{height} batch")
