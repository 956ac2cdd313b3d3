"""Veiling light, by Koschmieder's law: part of the scene's light is replaced by that of the medium.

Fog, dust, glare and a dirty lens all do this. The scene's depth is unknown, so it is drawn at random.
"""

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageFilter
from pydantic import Field

from ctaod_core.generalization.objective import Objective
from ctaod_core.generalization.objectives import OBJECTIVES
from ctaod_core.settings import Settings

_MOST_PATCHES = 5  # along a side, over which the density varies
_BRIGHTNESS = (70, 250)
_TINT = 0.08
_MOST_BLUR = 1.2  # pixels: scattered light also blurs


class HazeSettings(Settings):
    hazy_share: float = Field(0.6, gt=0, le=1)
    least_transmission: float = Field(0.1, gt=0, lt=1)  # the share of the scene's light that always remains


@OBJECTIVES.register("haze")
class Haze(Objective):
    settings_type = HazeSettings

    def augmented(self, image: Image.Image, random: Generator) -> Image.Image:
        if random.random() >= self.settings.hazy_share:
            return image
        strength = random.random()
        depth = random.uniform(0.3, 1, random.integers(2, _MOST_PATCHES, 2, endpoint=True))
        transmission = self.settings.least_transmission ** (strength * depth)
        kept = Image.fromarray((255 * transmission).round().astype(np.uint8))
        light = random.uniform(*_BRIGHTNESS) * random.uniform(1 - _TINT, 1 + _TINT, 3)
        veil = Image.new("RGB", image.size, tuple(int(level) for level in light.clip(0, 255)))
        scene = image.filter(ImageFilter.GaussianBlur(_MOST_BLUR * strength * random.random()))
        return Image.composite(scene, veil, kept.resize(image.size, Image.Resampling.BILINEAR))
