"""Putting a dataset's labels in terms of a detector's classes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ctaod_core.data.dataset import ANY_CLASS, Dataset
from ctaod_core.errors import InputError, unknown_name

IGNORE = "ignore"  # as the target of a class map: turn these boxes into ignore regions
_UNMATCHED = -2
_SYNONYMS = {
    "pedestrian": "person",
    "bike": "bicycle",
    "motor": "motorcycle",
    "motorbike": "motorcycle",
    "aeroplane": "airplane",
    "sofa": "couch",
    "tvmonitor": "tv",
}


class Relabelled(NamedTuple):
    dataset: Dataset
    unmatched: list[str]  # classes with boxes that the detector does not know; those boxes are left out


def _spelling(name: str) -> str:
    return "".join(character for character in name.casefold() if character.isalnum())


def _meaning(name: str) -> str:
    return _SYNONYMS.get(_spelling(name), _spelling(name))


def _find(name: str, classes: Sequence[str]) -> int:
    for normalise in (str, _spelling, _meaning):
        matches = [index for index, other in enumerate(classes) if normalise(other) == normalise(name)]
        if matches:
            return matches[0]
    return _UNMATCHED


def relabel(
    dataset: Dataset, classes: Sequence[str], class_map: Mapping[str, str] | None = None
) -> Relabelled:
    """Match classes by name, whatever their case and spacing. `class_map` overrides that."""
    labels = [_find(name, classes) for name in dataset.classes]
    for name, target in (class_map or {}).items():
        index = _find(name, dataset.classes)
        if index == _UNMATCHED:
            raise InputError(f"{dataset.name}: class_map: {unknown_name('class', name, dataset.classes)}")
        labels[index] = ANY_CLASS if target == IGNORE else _find(target, classes)
        if labels[index] == _UNMATCHED:
            raise InputError(
                f"{dataset.name}: class_map: {unknown_name('class', target, [*classes, IGNORE])}"
            )

    objects = dataset.objects
    mapped = np.array([*labels, ANY_CLASS])[objects.label]  # ANY_CLASS is -1, so it picks the last entry
    unmatched = sorted({dataset.classes[label] for label in np.unique(objects.label[mapped == _UNMATCHED])})
    objects = objects._replace(label=mapped, ignore=objects.ignore | (mapped == ANY_CLASS))
    objects = objects.select(mapped != _UNMATCHED)
    if objects.ignore.all():
        if not unmatched:
            raise InputError(f"{dataset.name}: the {len(dataset)} selected images have no boxes")
        raise InputError(
            f"{dataset.name}: none of its classes ({', '.join(unmatched[:8])}) is one of the detector's "
            f"({', '.join(classes[:8])}); join them with the dataset's `class_map` setting"
        )
    return Relabelled(dataset.with_objects(objects, classes), unmatched)
