"""Synthetic street scenes with cars and pedestrians, so that everything can run with no download."""

from typing import Any, Literal

import numpy as np
from pydantic import Field

from ctaod_core.data.building import build_dataset, object_record
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.images import encode_losslessly, image_digest
from ctaod_core.data.scenes.conditions import TimeOfDay, Weather, photograph
from ctaod_core.data.scenes.sprites import HEIGHT, WIDTH
from ctaod_core.data.scenes.street import CLASSES, Place, draw_street
from ctaod_core.progress import Advance, no_progress
from ctaod_core.settings import Seed, Settings

_MIN_VISIBLE_SHARE = 0.25  # an object with less of it in view is an ignore region


class SceneSettings(Settings):
    images: int = Field(200, ge=1, le=100_000)
    weather: Weather = "clear"
    time_of_day: TimeOfDay = "day"
    drift: bool = False  # from a clear day into these conditions and back, over the images
    cars: float = Field(2.5, ge=0, le=30)  # mean per image
    pedestrians: float = Field(2.0, ge=0, le=60)
    place: Place = "town"
    link: float | None = Field(None, ge=0, le=1)  # between an object's class and what it stands before
    # Splits never share a street. Within one, scene i is the same street under every condition.
    split: Literal["train", "tuning", "test"] = "test"
    seed: Seed = 0


def generate_scenes(settings: SceneSettings, advance: Advance = no_progress) -> Dataset:
    """An indexed dataset that holds its images."""
    streets = settings.split + (f" {settings.seed}" if settings.seed else "")
    name = f"synthetic scenes ({streets}, {settings.weather}, {settings.time_of_day})"
    scenes = []
    for index in range(settings.images):
        scenes.append(_scene(settings, index))
        advance(1)
    return build_dataset(name, scenes, CLASSES, synthetic=True)


def _scene(settings: SceneSettings, index: int) -> dict[str, Any]:
    random = np.random.default_rng([settings.seed, ("train", "tuning", "test").index(settings.split), index])
    cars, pedestrians = random.poisson(settings.cars), random.poisson(settings.pedestrians)
    street = draw_street(random, cars, pedestrians, settings.place, settings.link)
    strength = 1 - abs(2 * index / max(settings.images - 1, 1) - 1) if settings.drift else 1.0
    encoded = encode_losslessly(photograph(street, settings.weather, settings.time_of_day, random, strength))
    return {
        "id": str(index),
        "path": f"scene {index}",
        "encoded": encoded,
        "width": WIDTH,
        "height": HEIGHT,
        "digest": image_digest(encoded),
        "attributes": {"weather": settings.weather, "timeofday": settings.time_of_day},
        "objects": [
            object_record(
                actor.xyxy,
                CLASSES[actor.label],
                visible=actor.visible,
                visibility=actor.visible_share,
                ignore=actor.visible_share < _MIN_VISIBLE_SHARE,
            )
            for actor in street.actors
        ],
    }
