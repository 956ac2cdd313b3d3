"""One street in clear daylight, drawn far to near so that objects hide each other."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageDraw

CLASSES = ("car", "person")
HEIGHT, WIDTH = 128, 192
_OVERSAMPLING = 2
_CAMERA_HEIGHT = 1.6  # metres

Colour = tuple[int, ...]
Box = tuple[float, float, float, float]


class Actor(NamedTuple):
    label: int
    xyxy: Box  # the whole object, as far as it is inside the image
    visible: Box
    visible_share: float


class Street(NamedTuple):
    colour: NDArray[np.floating]  # (H, W, 3) in [0, 1]
    distance: NDArray[np.floating]  # (H, W) from 0 at the camera to 1 at the horizon
    lamps: NDArray[np.floating]  # (H, W): 1 on what shines in the dark
    actors: list[Actor]


class _Sprite:
    """A transparent picture, drawn on in coordinates from 0 to 1. Lamps are marked on a second layer."""

    def __init__(self, width: float, height: float) -> None:
        size = max(round(width * _OVERSAMPLING), 2), max(round(height * _OVERSAMPLING), 2)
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


def _car(random: Generator, metre: float) -> _Sprite:
    paint, glass, tyre = _colour(random, saturation=1), _colour(random, 30, 100, 0.3), (22, 22, 24)
    height = random.uniform(1.3, 1.7) * metre
    if random.random() < 0.5:  # from the side
        car = _Sprite(height * random.uniform(2.0, 2.6), height)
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
    car = _Sprite(height * random.uniform(1.1, 1.35), height)
    light = (250, 245, 200) if random.random() < 0.5 else (200, 30, 25)
    car.polygon(paint, 0.06, 0.42, 0.2, 0, 0.8, 0, 0.94, 0.42)
    car.polygon(glass, 0.15, 0.37, 0.25, 0.08, 0.75, 0.08, 0.85, 0.37)
    car.rectangle(paint, 0, 0.4, 1, 0.84)
    car.rectangle((215, 215, 205), 0.39, 0.64, 0.61, 0.73)
    for left in (0.05, 0.76):
        car.rectangle(tyre, left, 0.84, left + 0.19, 1)
        car.lamp(light, left, 0.48, left + 0.19, 0.59)
    return car


def _pedestrian(random: Generator, metre: float) -> _Sprite:
    height = random.uniform(1.55, 1.95) * metre
    person = _Sprite(height * random.uniform(0.34, 0.44), height)
    skin = tuple(int(value) for value in np.array([240, 195, 165]) * random.uniform(0.4, 1))
    coat, trousers, stride = _colour(random, saturation=1), _colour(random, 15, 140), random.uniform(0, 0.2)
    person.polygon(trousers, 0.25, 0.5, 0.52, 0.5, 0.45 - stride, 1, 0.22 - stride, 1)
    person.polygon(trousers, 0.48, 0.5, 0.75, 0.5, 0.78 + stride, 1, 0.55 + stride, 1)
    person.polygon(coat, 0.2, 0.18, 0.8, 0.18, 1, 0.5, 0.86, 0.52, 0.76, 0.36, 0.76, 0.56, 0.24, 0.56)
    person.polygon(coat, 0.2, 0.18, 0.3, 0.3, 0.14, 0.52, 0, 0.5)
    person.ellipse(_colour(random, 15, 110, 0.4), 0.29, 0, 0.71, 0.14)
    person.ellipse(skin, 0.31, 0.04, 0.69, 0.19)
    return person


def _tree(random: Generator, metre: float) -> _Sprite:
    tree = _Sprite(random.uniform(1.2, 2) * metre, random.uniform(2.6, 3.6) * metre)
    tree.rectangle((85, 62, 42), 0.43, 0.5, 0.57, 1)
    tree.ellipse((int(random.integers(30, 90)), int(random.integers(90, 150)), 50), 0, 0, 1, 0.55)
    return tree


def _sign(random: Generator, metre: float) -> _Sprite:
    sign = _Sprite(0.6 * metre, random.uniform(1.8, 2.6) * metre)
    sign.rectangle((130, 130, 135), 0.4, 0.1, 0.6, 1)
    sign.ellipse(_colour(random, saturation=1), 0, 0, 1, 0.26)
    return sign


def _crate(random: Generator, metre: float) -> _Sprite:
    crate = _Sprite(random.uniform(0.6, 1.6) * metre, random.uniform(0.6, 1) * metre)
    crate.rectangle(_colour(random), 0, 0, 1, 1)
    crate.rectangle(_colour(random, 20, 110), 0, 0, 1, 0.18)
    return crate


def _backdrop(random: Generator, horizon: float) -> _Sprite:
    """Sky, houses and road. `horizon` is a share of the height."""
    backdrop = _Sprite(WIDTH, HEIGHT)
    backdrop.rectangle(
        tuple(int(value) for value in random.uniform([140, 175, 215], [190, 210, 245])), 0, 0, 1, 1
    )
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


def _bounds(mask: NDArray[np.bool_]) -> Box:
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    left, top, right, bottom = np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1]) / _OVERSAMPLING
    return left, top, right, bottom


def draw_street(random: Generator, cars: int, pedestrians: int) -> Street:
    horizon = random.uniform(0.36, 0.46) * HEIGHT
    canvas = _backdrop(random, horizon / HEIGHT)
    painters: list[Callable[[Generator, float], _Sprite]] = [*[_car] * cars, *[_pedestrian] * pedestrians]
    painters += [(_tree, _sign, _crate)[kind] for kind in random.integers(3, size=random.integers(1, 5))]
    # How far below the horizon a thing stands decides both its size and its distance.
    drops = np.sort(random.uniform(0.14, 0.42, len(painters))) * HEIGHT
    owner = Image.new("I", canvas.picture.size)
    silhouettes = []
    for number, (choice, drop) in enumerate(
        zip(random.permutation(len(painters)), drops, strict=True), start=1
    ):
        sprite = painters[choice](random, 0.8 * drop / _CAMERA_HEIGHT)
        x = round(random.uniform(0.04, 0.96) * WIDTH * _OVERSAMPLING - sprite.picture.width / 2)
        corner = x, round((horizon + drop) * _OVERSAMPLING) - sprite.picture.height
        shape = sprite.picture.getchannel("A")
        canvas.picture.paste(sprite.picture, corner, shape)
        canvas.lamps.paste(sprite.lamps, corner, shape)
        owner.paste(Image.new("I", shape.size, number), corner, shape.convert("1"))
        if choice < cars + pedestrians:
            silhouettes.append((number, int(choice >= cars), np.asarray(owner) == number))

    owners = np.asarray(owner)
    actors = [
        Actor(label, _bounds(whole), _bounds(seen), seen.sum() / whole.sum())
        for number, label, whole in silhouettes
        if (seen := owners == number).any()
    ]
    coarse = owners[::_OVERSAMPLING, ::_OVERSAMPLING]
    drop_of_pixel = np.where(coarse > 0, np.append(0, drops)[coarse], np.arange(HEIGHT)[:, None] - horizon)
    colour, lamps = (
        np.asarray(layer.reduce(_OVERSAMPLING), np.float32) / 255
        for layer in (canvas.picture.convert("RGB"), canvas.lamps)
    )
    distance = (0.1 * HEIGHT / np.maximum(drop_of_pixel, 0.1 * HEIGHT)).astype(np.float32)
    return Street(colour, distance, lamps, actors)
