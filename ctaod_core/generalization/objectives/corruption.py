"""Corruption augmentation, after DivAlign (Danish et al., arXiv 2405.14497). No operation imitates weather.

These are not COCO-C's functions, which are too slow for a loader and not thread-safe, but they resemble them.
"""

import io
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageEnhance, ImageFilter
from pydantic import Field

from ctaod_core.generalization.objective import Objective
from ctaod_core.generalization.objectives import OBJECTIVES
from ctaod_core.settings import Settings

_REFERENCE_SIDE = 400  # blurs and blocks are this size's; they scale with the image


def _scale(image: Image.Image) -> float:
    return min(image.size) / _REFERENCE_SIDE


def _either_way(strength: float, most: float, random: Generator) -> float:
    """A factor between 1 / `most` and `most`."""
    return float(most ** (strength * random.choice([-1, 1])))


def _noise(image: Image.Image, strength: float, random: Generator) -> Image.Image:
    pixels = np.asarray(image, np.float32)
    spread = 40 if random.random() < 0.5 else 4 * np.sqrt(pixels)  # of the sensor, or of counting photons
    pixels = pixels + strength * spread * random.standard_normal(pixels.shape, np.float32)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _impulses(image: Image.Image, strength: float, random: Generator) -> Image.Image:
    pixels = np.array(image)
    count = int(0.1 * strength * pixels.size)
    pixels.reshape(-1)[random.integers(pixels.size, size=count)] = 255 * random.integers(2, size=count)
    return Image.fromarray(pixels)


def _defocus(image: Image.Image, strength: float, random: Generator) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(3 * strength * _scale(image)))


def _motion(image: Image.Image, strength: float, random: Generator) -> Image.Image:
    length = 6 * strength * _scale(image)
    return image.filter(ImageFilter.BoxBlur((length, 0) if random.random() < 0.5 else (0, length)))


def _pixelated(image: Image.Image, strength: float, random: Generator) -> Image.Image:
    size = [max(round(side / (1 + 3 * strength * _scale(image))), 1) for side in image.size]
    return image.resize((size[0], size[1]), Image.Resampling.BOX).resize(image.size, Image.Resampling.NEAREST)


def _compressed(image: Image.Image, strength: float, random: Generator) -> Image.Image:
    image.save(buffer := io.BytesIO(), "JPEG", quality=round(50 - 42 * strength))
    return Image.open(buffer).convert("RGB")


def _brightness(image: Image.Image, strength: float, random: Generator) -> Image.Image:
    gamma = _either_way(strength, 3, random)
    return image.point([round(255 * (level / 255) ** gamma) for level in range(256)] * 3)


def _contrast(image: Image.Image, strength: float, random: Generator) -> Image.Image:
    return ImageEnhance.Contrast(image).enhance(1 - 0.85 * strength)


def _saturation(image: Image.Image, strength: float, random: Generator) -> Image.Image:
    return ImageEnhance.Color(image).enhance(_either_way(strength, 5, random))


def _high_pass(image: Image.Image, strength: float, random: Generator) -> Image.Image:
    return image.filter(ImageFilter.UnsharpMask(8 * _scale(image), round(300 * strength), 0))


# Each takes an image and a strength from 0 to 1.
OPERATIONS: tuple[Callable[[Image.Image, float, Generator], Image.Image], ...] = (
    *(_noise, _impulses, _defocus, _motion, _pixelated, _compressed),
    *(_brightness, _contrast, _saturation, _high_pass),
)


class CorruptionSettings(Settings):
    corrupted_share: float = Field(0.75, gt=0, le=1)
    operations: int = Field(2, ge=1, le=len(OPERATIONS))  # on each corrupted image
    strength: float = Field(1, gt=0, le=1)  # the most that is drawn


@OBJECTIVES.register("corruption")
class Corruption(Objective):
    settings_type = CorruptionSettings

    def augmented(self, image: Image.Image, random: Generator) -> Image.Image:
        if random.random() < self.settings.corrupted_share:
            for number in random.choice(len(OPERATIONS), self.settings.operations, replace=False):
                image = OPERATIONS[number](image, random.uniform(0, self.settings.strength), random)
        return image
