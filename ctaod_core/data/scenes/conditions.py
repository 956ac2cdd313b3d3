"""What weather, light and the camera's sensor do to a street."""

from typing import Any, Literal

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

from ctaod_core.data.scenes.sprites import HEIGHT, WIDTH
from ctaod_core.data.scenes.street import Street

Weather = Literal["clear", "fog", "rain", "snow"]
TimeOfDay = Literal["day", "dusk", "night"]

# Extinction over the distance to the horizon, and the brightness of the haze.
_HAZE = {"clear": (0.05, 0.85), "fog": (2.6, 0.8), "rain": (0.9, 0.5), "snow": (0.8, 0.85)}
# The light's colour, how strongly lamps show, and the sensor's noise.
_LIGHT = {
    "day": ((1.0, 1.0, 1.0), 0.0, 0.01),
    "dusk": ((0.72, 0.5, 0.38), 0.3, 0.02),
    "night": ((0.2, 0.22, 0.32), 0.7, 0.025),
}


def photograph(
    street: Street, weather: Weather, time_of_day: TimeOfDay, random: Generator, strength: float = 1.0
) -> Image.Image:
    """At a `strength` of 0 it is a clear day."""

    def partly(usual: Any, full: Any) -> Any:
        return (1 - strength) * np.array(usual) + strength * np.array(full)

    extinction, haze = partly(_HAZE["clear"], _HAZE[weather]).tolist()
    transmitted = np.exp(-extinction * random.uniform(0.85, 1.15) * street.distance)[..., None]
    colour = street.colour * transmitted + haze * (1 - transmitted)
    if weather in ("rain", "snow"):
        colour += strength * _precipitation(weather, random)[..., None] * (0.95 - colour)

    light, lamp_strength, noise = (
        partly(*pair).tolist() for pair in zip(_LIGHT["day"], _LIGHT[time_of_day], strict=True)
    )
    colour = colour * np.array(light) * random.uniform(0.9, 1.1)
    if lamp_strength:
        lamps = Image.fromarray((street.lamps * 255).astype(np.uint8))
        glow = street.lamps / 2 + _blurred(lamps, 2.0)
        colour += lamp_strength * glow[..., None] * transmitted * np.array([1, 0.85, 0.55])
    colour += noise * random.standard_normal(colour.shape, np.float32)
    return Image.fromarray((colour.clip(0, 1) * 255).round().astype(np.uint8))


def _blurred(layer: Image.Image, radius: float) -> NDArray[np.floating]:
    return np.asarray(layer.filter(ImageFilter.GaussianBlur(radius)), np.float32) / 255


def _precipitation(weather: Weather, random: Generator) -> NDArray[np.floating]:
    """(H, W) opacity of streaks or flakes."""
    layer = Image.new("L", (WIDTH, HEIGHT))
    draw, wind = ImageDraw.Draw(layer), random.uniform(-0.4, 0.4)
    for x, y, size, opacity in random.uniform([0, -8, 0.3, 70], [WIDTH, HEIGHT, 1, 220], (380, 4)):
        if weather == "rain":
            draw.line([x, y, x + 14 * size * wind, y + 14 * size], int(0.7 * opacity))
        else:
            draw.ellipse([x, y, x + 2.5 * size, y + 2.5 * size], int(opacity))
    return _blurred(layer, 0.5)
