"""The things and backdrops that synthetic scenes are put together from."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw

HEIGHT, WIDTH = 128, 192
OVERSAMPLING = 2

Colour = tuple[int, ...]


class Sprite:
    """A transparent picture, drawn on in coordinates from 0 to 1. Lamps are marked on a second layer."""

    def __init__(self, width: float, height: float) -> None:
        size = max(round(width * OVERSAMPLING), 2), max(round(height * OVERSAMPLING), 2)
        self.picture, self.lamps = Image.new("RGBA", size), Image.new("L", size)
        self._draw = ImageDraw.Draw(self.picture)

    def _scaled(self, points: Sequence[float]) -> list[float]:
        return [value * (self.picture.size[axis % 2] - 1) for axis, value in enumerate(points)]

    def polygon(self, colour: Colour, *points: float) -> None:
        self._draw.polygon(self._scaled(points), colour)

    def rectangle(self, colour: Colour, *box: float) -> None:
        self._draw.rectangle(self._scaled(box), colour)

    def ellipse(self, colour: Colour, *box: float) -> None:
        self._draw.ellipse(self._scaled(box), colour)

    def lamp(self, colour: Colour, *box: float) -> None:
        self.rectangle(colour, *box)
        ImageDraw.Draw(self.lamps).rectangle(self._scaled(box), 255)


def _colour(random: Generator, low: int = 20, high: int = 235, saturation: float = 0.7) -> Colour:
    channels = random.uniform(low, high, 3)
    return tuple(int(value) for value in channels.mean() + saturation * (channels - channels.mean()))


def draw_car(random: Generator, metre: float) -> Sprite:
    paint, glass, tyre = _colour(random, saturation=1), _colour(random, 30, 100, 0.3), (22, 22, 24)
    height = random.uniform(1.3, 1.7) * metre
    if random.random() < 0.5:  # from the side
        car = Sprite(height * random.uniform(2.0, 2.6), height)
        front, back = random.uniform(0.12, 0.25), random.uniform(0.75, 0.95)
        car.polygon(paint, front, 0.42, front + 0.14, 0, back - 0.1, 0, back, 0.42)
        car.polygon(glass, front + 0.06, 0.38, front + 0.16, 0.09, back - 0.13, 0.09, back - 0.06, 0.38)
        car.rectangle(paint, 0, 0.4, 1, 0.82)
        car.lamp((250, 245, 200), 0, 0.47, 0.05, 0.57)
        car.lamp((200, 30, 25), 0.96, 0.47, 1, 0.57)
        for left in (0.12, 0.7):
            car.ellipse(tyre, left, 0.6, left + 0.18, 1)
            car.ellipse((170, 170, 175), left + 0.055, 0.72, left + 0.125, 0.88)
        return car
    car = Sprite(height * random.uniform(1.1, 1.35), height)
    light = (250, 245, 200) if random.random() < 0.5 else (200, 30, 25)
    car.polygon(paint, 0.06, 0.42, 0.2, 0, 0.8, 0, 0.94, 0.42)
    car.polygon(glass, 0.15, 0.37, 0.25, 0.08, 0.75, 0.08, 0.85, 0.37)
    car.rectangle(paint, 0, 0.4, 1, 0.84)
    car.rectangle((215, 215, 205), 0.39, 0.64, 0.61, 0.73)
    for left in (0.05, 0.76):
        car.rectangle(tyre, left, 0.84, left + 0.19, 1)
        car.lamp(light, left, 0.48, left + 0.19, 0.59)
    return car


def draw_pedestrian(random: Generator, metre: float) -> Sprite:
    height = random.uniform(1.55, 1.95) * metre
    person = Sprite(height * random.uniform(0.34, 0.44), height)
    skin = tuple(int(value) for value in np.array([240, 195, 165]) * random.uniform(0.4, 1))
    coat, trousers, stride = _colour(random, saturation=1), _colour(random, 15, 140), random.uniform(0, 0.2)
    person.polygon(trousers, 0.25, 0.5, 0.52, 0.5, 0.45 - stride, 1, 0.22 - stride, 1)
    person.polygon(trousers, 0.48, 0.5, 0.75, 0.5, 0.78 + stride, 1, 0.55 + stride, 1)
    person.polygon(coat, 0.2, 0.18, 0.8, 0.18, 1, 0.5, 0.86, 0.52, 0.76, 0.36, 0.76, 0.56, 0.24, 0.56)
    person.polygon(coat, 0.2, 0.18, 0.3, 0.3, 0.14, 0.52, 0, 0.5)
    person.ellipse(_colour(random, 15, 110, 0.4), 0.29, 0, 0.71, 0.14)
    person.ellipse(skin, 0.31, 0.04, 0.69, 0.19)
    return person


def draw_tree(random: Generator, metre: float) -> Sprite:
    tree = Sprite(random.uniform(1.2, 2) * metre, random.uniform(2.6, 3.6) * metre)
    tree.rectangle((85, 62, 42), 0.43, 0.5, 0.57, 1)
    tree.ellipse((int(random.integers(30, 90)), int(random.integers(90, 150)), 50), 0, 0, 1, 0.55)
    return tree


def draw_sign(random: Generator, metre: float) -> Sprite:
    sign = Sprite(0.6 * metre, random.uniform(1.8, 2.6) * metre)
    sign.rectangle((130, 130, 135), 0.4, 0.1, 0.6, 1)
    sign.ellipse(_colour(random, saturation=1), 0, 0, 1, 0.26)
    return sign


def draw_crate(random: Generator, metre: float) -> Sprite:
    crate = Sprite(random.uniform(0.6, 1.6) * metre, random.uniform(0.6, 1) * metre)
    crate.rectangle(_colour(random), 0, 0, 1, 1)
    crate.rectangle(_colour(random, 20, 110), 0, 0, 1, 0.18)
    return crate


def draw_town(random: Generator, horizon: float) -> Sprite:
    """Sky, houses and road. `horizon` is a share of the height."""
    backdrop = Sprite(WIDTH, HEIGHT)
    backdrop.rectangle(_between(random, (140, 175, 215), (190, 210, 245)), 0, 0, 1, 1)
    left = random.uniform(-0.1, 0)
    while left < 1:
        width, top = random.uniform(0.1, 0.24), random.uniform(0, horizon - 0.08)
        backdrop.rectangle(_colour(random, 90, 215, 0.4), left, top, left + width, horizon + 0.05)
        glass = _colour(random, 40, 120, 0.3)
        for y in np.arange(top + 0.03, horizon - 0.03, 0.075):
            for x in np.arange(left + 0.015, left + width - 0.03, 0.045):
                paint = backdrop.lamp if random.random() < 0.15 else backdrop.rectangle
                paint(glass, float(x), float(y), float(x) + 0.02, float(y) + 0.035)
        left += width + random.uniform(0, 0.03)
    backdrop.rectangle(_colour(random, 120, 180, 0.3), 0, horizon + 0.05, 1, 1)
    centre, edge = random.uniform(0.3, 0.7), horizon + 0.05
    backdrop.polygon(_colour(random, 70, 125, 0.1), centre - 0.1, edge, centre + 0.1, edge, 1.6, 1, -0.6, 1)
    foot = random.uniform(0.2, 0.8)
    for near in (0.08, 0.25, 0.5, 0.85):
        ends = [(centre + (foot - centre) * t, edge + (1 - edge) * t, 0.014 * t) for t in (near, near * 1.35)]
        (x0, y0, w0), (x1, y1, w1) = ends
        backdrop.polygon((225, 225, 215), x0 - w0, y0, x0 + w0, y0, x1 + w1, y1, x1 - w1, y1)
    return backdrop


def draw_park(random: Generator, horizon: float) -> Sprite:
    """Sky, a wood, a lawn and a path."""
    park = Sprite(WIDTH, HEIGHT)
    park.rectangle(_between(random, (170, 190, 200), (235, 235, 245)), 0, 0, 1, 1)
    for centre, top, radius in random.uniform([0, 0.05, 0.04], [1, horizon, 0.12], (30, 3)):
        park.ellipse(
            _between(random, (20, 60, 15), (110, 140, 60)),
            centre - radius,
            top,
            centre + radius,
            horizon + 0.2,
        )
    park.rectangle(_between(random, (70, 115, 40), (125, 165, 80)), 0, horizon + 0.05, 1, 1)
    for x, y in random.uniform([0, horizon + 0.06], [1, 1], (120, 2)):
        park.ellipse(_between(random, (40, 90, 20), (190, 200, 110)), x, y, x + 0.025 * y, y + 0.02 * y)
    far, near = random.uniform(0.1, 0.9, 2)
    sand = _between(random, (175, 155, 115), (215, 190, 145))
    park.polygon(sand, far - 0.02, horizon + 0.05, far + 0.02, horizon + 0.05, near + 0.2, 1, near - 0.2, 1)
    return park


def draw_backing(random: Generator, behind: Sprite, *, hedge: bool) -> Sprite:
    """A hedge or a brick wall, somewhat larger than what stands before it."""
    width, height = (side / OVERSAMPLING for side in behind.picture.size)
    backing = Sprite(width + random.uniform(0.3, 0.9) * height, height * random.uniform(1.1, 1.4))
    shades = ((20, 95, 25), (70, 170, 70)) if hedge else ((150, 50, 35), (205, 90, 65))
    backing.rectangle(_between(random, *shades), 0, 0, 1, 1)
    for x, y in random.uniform(0, 0.9, (24, 2)):
        if hedge:
            backing.ellipse(_between(random, *shades), x, y, x + 0.15, y + 0.15)
        else:
            backing.rectangle(_between(random, *shades), x, y, x + 0.25, y + 0.06)
    return backing


def _between(random: Generator, darkest: Colour, lightest: Colour) -> Colour:
    return tuple(int(value) for value in random.uniform(darkest, lightest))
