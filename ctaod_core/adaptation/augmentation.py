"""FixMatch's strong augmentation (Sohn et al., arXiv 2001.07685), without the operations that move boxes."""

from collections.abc import Callable
from random import Random

import torch
from torch import Tensor
from torchvision.transforms.v2 import functional

from ctaod_core.data.records import Images

_OPERATIONS_PER_IMAGE, _CHANCE = 2, 0.5
_CUTOUT_SIDE, _GREY = 16, 127


def _factor(level: float) -> float:
    return 0.05 + 0.9 * level


# Each takes (3, h, w) uint8 pixels and a level from 0.1 to 0.9.
_OPERATIONS: tuple[Callable[[Tensor, float], Tensor], ...] = (
    lambda pixels, level: pixels,
    lambda pixels, level: functional.autocontrast(pixels),
    lambda pixels, level: functional.equalize(pixels),
    lambda pixels, level: functional.adjust_brightness(pixels, _factor(level)),
    lambda pixels, level: functional.adjust_saturation(pixels, _factor(level)),
    lambda pixels, level: functional.adjust_contrast(pixels, _factor(level)),
    lambda pixels, level: functional.adjust_sharpness(pixels, _factor(level)),
    lambda pixels, level: functional.posterize(pixels, 4 + int(4 * level)),
    lambda pixels, level: functional.solarize(pixels, 256 - int(256 * level)),
)


def strongly_augmented(images: Images, seed: int) -> Images:
    random, batch = Random(seed), images.pixels.clone(memory_format=torch.channels_last)
    for slot, (height, width) in enumerate(images.sizes.tolist()):
        pixels = batch[slot, :, :height, :width]
        for operation in random.choices(_OPERATIONS, k=_OPERATIONS_PER_IMAGE):
            if random.random() < _CHANCE:
                pixels.copy_(operation(pixels.contiguous(), random.randint(1, 9) / 10))
        top, left = (max(random.randrange(side) - _CUTOUT_SIDE // 2, 0) for side in (height, width))
        pixels[:, top : top + _CUTOUT_SIDE, left : left + _CUTOUT_SIDE] = _GREY
    return images._replace(pixels=batch)
