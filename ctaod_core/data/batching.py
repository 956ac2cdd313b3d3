"""From decoded images to padded batches, prepared in threads while the model computes."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image

from ctaod_core.data.dataset import Objects
from ctaod_core.data.records import Images, Targets

SIZE_MULTIPLE = 32  # the coarsest backbone stride; it also keeps the number of distinct shapes small


def canvas_for(sizes: Iterable[tuple[int, int]]) -> tuple[int, int]:
    height, width = (-(-max(sides) // SIZE_MULTIPLE) * SIZE_MULTIPLE for sides in zip(*sizes, strict=True))
    return height, width


def pad_images(
    images: Sequence[Image.Image], canvas: tuple[int, int] | None = None, *, pinned: bool = False
) -> Images:
    sizes = [(image.height, image.width) for image in images]
    shape = (len(images), *(canvas or canvas_for(sizes)), 3)
    pixels = torch.empty(shape, dtype=torch.uint8, pin_memory=pinned)
    # Filled through NumPy, so that loader threads start no OpenMP teams to compete with the model's.
    array = pixels.numpy()
    array.fill(0)
    for slot, image in enumerate(images):
        array[slot, : image.height, : image.width] = np.asarray(image)
    return Images(pixels.permute(0, 3, 1, 2), torch.tensor(sizes))


def pad_targets(objects: Sequence[Objects], seeds: Sequence[int]) -> Targets:
    """`objects` holds each image's annotations, already in pixels of the resized image."""
    counts = np.array([len(own.label) for own in objects])
    slots = max(16, 1 << int(counts.max() - 1).bit_length())  # powers of two keep recompilation rare
    valid = np.arange(slots) < counts[:, None]

    def padded(field: str, dtype: type) -> torch.Tensor:
        flat = np.concatenate([getattr(own, field) for own in objects])
        array: np.ndarray = np.zeros((*valid.shape, *flat.shape[1:]), dtype)
        array[valid] = flat
        return torch.from_numpy(array)

    return Targets(
        xyxy=padded("xyxy", np.float32),
        visible=padded("visible", np.float32),
        labels=padded("label", np.int64),
        ignore=padded("ignore", np.bool_),
        valid=torch.from_numpy(valid),
        seeds=torch.tensor(seeds),
    )


def prefetch[Item, Prepared](
    prepare: Callable[[Item], Prepared], items: Iterable[Item]
) -> Iterator[Prepared]:
    """`map`, in order, running a bounded number of items ahead. Pillow releases the GIL while it works."""
    threads = min(torch.get_num_threads(), 8)
    pending: deque[Future[Prepared]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(prepare, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
