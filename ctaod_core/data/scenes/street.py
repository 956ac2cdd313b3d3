"""One street in clear daylight, drawn far to near so that objects hide each other."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image

from ctaod_core.data.scenes.sprites import (
    HEIGHT,
    OVERSAMPLING,
    WIDTH,
    Sprite,
    draw_backing,
    draw_car,
    draw_crate,
    draw_park,
    draw_pedestrian,
    draw_sign,
    draw_town,
    draw_tree,
)

CLASSES = ("car", "person")
_CAMERA_HEIGHT = 1.6  # metres

Place = Literal["town", "park"]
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


def _bounds(mask: NDArray[np.bool_]) -> Box:
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    left, top, right, bottom = np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1]) / OVERSAMPLING
    return left, top, right, bottom


def draw_street(
    random: Generator, cars: int, pedestrians: int, place: Place = "town", link: float | None = None
) -> Street:
    """`link` is the chance of a hedge behind a pedestrian and of a wall behind a car; else the other."""
    horizon = random.uniform(0.36, 0.46) * HEIGHT
    canvas = (draw_town if place == "town" else draw_park)(random, horizon / HEIGHT)
    painters: list[Callable[[Generator, float], Sprite]] = [
        *[draw_car] * cars,
        *[draw_pedestrian] * pedestrians,
    ]
    painters += [
        (draw_tree, draw_sign, draw_crate)[kind] for kind in random.integers(3, size=random.integers(1, 5))
    ]
    # How far below the horizon a thing stands decides both its size and its distance.
    drops = np.sort(random.uniform(0.14, 0.42, len(painters))) * HEIGHT
    owner = Image.new("I", canvas.picture.size)
    things, backings = [], random.spawn(1)[0]  # a generator of their own leaves the street as it is
    for choice, drop in zip(random.permutation(len(painters)), drops, strict=True):
        sprite = painters[choice](random, 0.8 * drop / _CAMERA_HEIGHT)
        x = round(random.uniform(0.04, 0.96) * WIDTH * OVERSAMPLING - sprite.picture.width / 2)
        corner = x, round((horizon + drop) * OVERSAMPLING) - sprite.picture.height
        things.append((choice, sprite, corner))
        if link is not None and choice < cars + pedestrians:
            hedge = (backings.random() < link) == (choice >= cars)
            backing = draw_backing(backings, sprite, hedge=hedge).picture
            spare = np.subtract(backing.size, sprite.picture.size)
            canvas.picture.paste(backing, (x - int(spare[0] * backings.random()), corner[1] - int(spare[1])))

    silhouettes = []
    for number, (choice, sprite, corner) in enumerate(things, start=1):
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
    coarse = owners[::OVERSAMPLING, ::OVERSAMPLING]
    drop_of_pixel = np.where(coarse > 0, np.append(0, drops)[coarse], np.arange(HEIGHT)[:, None] - horizon)
    colour, lamps = (
        np.asarray(layer.reduce(OVERSAMPLING), np.float32) / 255
        for layer in (canvas.picture.convert("RGB"), canvas.lamps)
    )
    distance = (0.1 * HEIGHT / np.maximum(drop_of_pixel, 0.1 * HEIGHT)).astype(np.float32)
    return Street(colour, distance, lamps, actors)
