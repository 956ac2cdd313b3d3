"""Training batches as a function of the seed and the step alone.

So a resumed run continues exactly, and any number of workers sees the same global batch.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ctaod_core.data.batching import canvas_for, pad_images, pad_targets
from ctaod_core.data.dataset import Dataset, Objects
from ctaod_core.data.images import resized_size
from ctaod_core.data.records import Images, Targets
from ctaod_core.training.settings import TrainingSettings

_CROPS_ON_AN_OBJECT = 0.8  # the other crops fall anywhere, so that sky and road are seen too
_MIN_SHARE_KEPT = 0.4  # an object that a crop cuts down to less becomes an ignore region

Augment = Callable[[Image.Image, np.random.Generator], Image.Image]


class _View(NamedTuple):
    """One augmented sample, planned from the index without opening the image."""

    dataset: Dataset
    row: int
    window: NDArray[np.float64]  # xyxy in the original image
    size: tuple[int, int]  # height and width of the result
    flip: bool
    seed: int


class TrainingBatches:
    def __init__(
        self, datasets: Sequence[Dataset], repeats: Sequence[int], settings: TrainingSettings, short_side: int
    ) -> None:
        """`datasets` are indexed and share their classes. An epoch holds each one `repeats` times.

        With equal sampling the datasets take turns, each `repeats` times, through epochs of their own.
        """
        self._datasets = datasets
        self._settings = settings
        self._short_sides = settings.short_sides or (short_side, short_side)
        turns = [number for number, repeat in enumerate(repeats) for _ in range(repeat)]
        images = [[(number, row) for row in range(len(dataset))] for number, dataset in enumerate(datasets)]
        # Samples come from the pools in turn. Each pool is shuffled anew whenever it has been used up.
        self._pools, self._turns = images, turns
        if settings.sampling == "proportional":
            self._pools, self._turns = [[image for number in turns for image in images[number]]], [0]
        self._order = lru_cache(maxsize=2 * len(self._pools))(self._shuffle)

    def batch(
        self,
        step: int,
        rank: int = 0,
        workers: int = 1,
        *,
        pinned: bool = False,
        augment: Augment | None = None,
        clips_boxes: bool = True,
    ) -> tuple[Images, Targets]:
        """This worker's consecutive share, padded to the size of the whole batch."""
        size = self._settings.batch_size
        views = [self._plan(sample) for sample in range(step * size, (step + 1) * size)]
        own = views[rank * size // workers : (rank + 1) * size // workers]
        images = pad_images(
            [_render(view, augment) for view in own], canvas_for(view.size for view in views), pinned=pinned
        )
        return images, pad_targets(
            [_objects_in(view, clips_boxes) for view in own], [view.seed for view in own]
        )

    def _shuffle(self, pool: int, epoch: int) -> NDArray[np.int64]:
        return np.random.default_rng([self._settings.seed, 0, epoch, pool]).permutation(
            len(self._pools[pool])
        )

    def _plan(self, sample: int) -> _View:
        rounds, turn = divmod(sample, len(self._turns))
        pool = self._turns[turn]
        earlier = rounds * self._turns.count(pool) + self._turns[:turn].count(pool)
        epoch, position = divmod(earlier, len(self._pools[pool]))
        number, row = self._pools[pool][self._order(pool, epoch)[position]]
        dataset = self._datasets[number]
        random = np.random.default_rng([self._settings.seed, 1, sample])

        original, (smallest, largest) = dataset.size(row), self._short_sides
        short_side = int(random.integers(smallest, largest, endpoint=True))
        resized = resized_size(original[0], original[1], short_side, self._settings.long_side)
        height, width = map(min, resized, self._settings.crop or resized)
        extent = np.array(original[::-1], float)
        span = extent * (np.array([width, height]) / resized[::-1])
        objects = dataset.objects_of(row)
        boxes = objects.xyxy[~objects.ignore]
        if len(boxes) and random.random() < _CROPS_ON_AN_OBJECT:
            centre = random.choice(boxes).reshape(2, 2).mean(0)
            corner = np.clip(centre - span * random.uniform(0.1, 0.9, 2), 0, extent - span)
        else:
            corner = random.random(2) * (extent - span)
        window = np.concatenate([corner, np.minimum(corner + span, extent)])
        return _View(
            dataset, row, window, (height, width), random.random() < 0.5, int(random.integers(2**31))
        )


def _render(view: _View, augment: Augment | None) -> Image.Image:
    image = view.dataset.image(view.row)
    left, top, right, bottom = view.window
    image = image.resize(view.size[::-1], Image.Resampling.BILINEAR, (left, top, right, bottom))
    image = ImageOps.mirror(image) if view.flip else image
    return augment(image, np.random.default_rng(view.seed)) if augment else image


def _objects_in(view: _View, clips_boxes: bool) -> Objects:
    objects = view.dataset.objects_of(view.row)
    height, width = view.size
    origin = np.tile(view.window[:2], 2)
    scale = np.tile([width, height] / (view.window[2:] - view.window[:2]), 2)

    def moved(boxes: NDArray[np.float64], clipped: bool = True) -> NDArray[np.float64]:
        boxes = (boxes - origin) * scale
        boxes = boxes.clip(0, [width, height, width, height]) if clipped else boxes
        return boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [width, 0, width, 0] if view.flip else boxes

    xyxy = moved(objects.xyxy)
    sides = xyxy[:, 2:] - xyxy[:, :2]
    # Where boxes may leave the image, only what the crop takes away counts against them.
    before = (
        objects.xyxy if clips_boxes else objects.xyxy.clip(0, np.tile(view.dataset.size(view.row)[::-1], 2))
    )
    cut = sides.prod(1) < _MIN_SHARE_KEPT * ((before[:, 2:] - before[:, :2]) * scale[:2]).prod(1)
    xyxy = xyxy if clips_boxes else moved(objects.xyxy, clipped=False)
    objects = objects._replace(
        xyxy=xyxy, visible=moved(objects.visible, clips_boxes), ignore=objects.ignore | cut
    )
    return objects.select(sides.min(1) >= 1)
