"""Putting a dataset's labels in terms of a detector's classes. The YAML files here are the named maps."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ctaod_core.data.dataset import ANY_CLASS, Dataset
from ctaod_core.data.files import read_yaml
from ctaod_core.errors import InputError, unknown_name

IGNORE = "ignore"  # as a target: these boxes become ignore regions for every class
DROP = "drop"  # as a target: these boxes are left out, on purpose
OTHERS = "*"  # as a key: the classes that no entry names, on either side
NO_MATCH = -2
_DROPPED = -3
_SYNONYMS = {
    "pedestrian": "person",
    "pedestrain": "person",  # as Pedestron's Caltech files spell it
    "bike": "bicycle",
    "motor": "motorcycle",
    "motorbike": "motorcycle",
    "aeroplane": "airplane",
    "sofa": "couch",
    "tvmonitor": "tv",
}

ClassMap = Mapping[str, str] | str | Path  # entries, the name of a shipped map, or a YAML file


class Relabelled(NamedTuple):
    dataset: Dataset
    unmatched: list[str]  # classes with boxes that the detector does not know; those boxes are left out


def named_maps() -> dict[str, Path]:
    return {file.stem: file for file in sorted(Path(__file__).parent.glob("*.yaml"))}


def read_class_map(name: str | Path) -> dict[str, str]:
    path = named_maps().get(str(name), Path(name).expanduser())
    if not path.is_file():
        raise (
            InputError(f"{name}: no such file")
            if path.suffix
            else unknown_name("class map", str(name), named_maps())
        )
    entries = read_yaml(path)
    if not isinstance(entries, dict) or not all(isinstance(value, str | int) for value in entries.values()):
        raise InputError(f"{path}: a class map has lines of the form `dataset's class: detector's class`")
    return {str(key): str(value) for key, value in entries.items()}


def _spelling(name: str) -> str:
    return "".join(character for character in name.casefold() if character.isalnum() or character == "?")


def _meaning(name: str) -> str:
    return _SYNONYMS.get(_spelling(name), _spelling(name))


def find_class(name: str, classes: Sequence[str]) -> int:
    """By exact name, else whatever the case and spacing, else by synonym; else `NO_MATCH`."""
    if name in classes:
        return classes.index(name)
    for normalise in (_spelling, _meaning):
        spellings = list(map(normalise, classes))
        if normalise(name) in spellings:
            return spellings.index(normalise(name))
    return NO_MATCH


def scored_classes(dataset: Dataset) -> list[str]:
    return [name for name in dataset.classes if name not in dataset.ignore_classes]


def relabel(dataset: Dataset, classes: Sequence[str], class_map: ClassMap | None = None) -> Relabelled:
    """Match classes by name. `class_map` overrides that.

    A named map or a file serves many datasets, so its entries need not apply; entries given directly must.
    """
    if not dataset.labelled:
        return Relabelled(replace(dataset, classes=tuple(classes)), [])
    entries = (
        dict(class_map or {})
        if class_map is None or isinstance(class_map, Mapping)
        else read_class_map(class_map)
    )
    if isinstance(class_map, Mapping):
        _require_applicable(entries, dataset, classes)

    def label_of(target: str) -> int:
        return {IGNORE: ANY_CLASS, DROP: _DROPPED}.get(target) or find_class(target, classes)

    keys, labels, promoted = list(entries), [], []
    for name in dataset.classes:
        entry = find_class(name, keys)
        if entry != NO_MATCH:
            label = label_of(entries[keys[entry]])
        elif name in dataset.ignore_classes:
            label = label_of(dataset.ignore_classes[name] or IGNORE)
        elif OTHERS in entries and find_class(name, list(entries.values())) == NO_MATCH:
            label = label_of(entries[OTHERS])
        else:
            label = find_class(name, classes)
        labels.append(label)
        # A class that is ignored by default, such as CityPersons' riders, counts once it is mapped.
        promoted.append(entry != NO_MATCH and name in dataset.ignore_classes)

    objects = dataset.objects
    mapped = np.array([*labels, ANY_CLASS])[objects.label]  # ANY_CLASS is -1, so it picks the last entry
    ignore = np.where(np.array([*promoted, False])[objects.label], objects.crowd, objects.ignore)
    lost = np.unique(objects.label[(mapped == NO_MATCH) & ~ignore])
    unmatched = sorted(dataset.classes[label] for label in lost)
    objects = objects._replace(label=mapped, ignore=ignore | (mapped == ANY_CLASS)).select(
        mapped >= ANY_CLASS
    )
    if unmatched and objects.ignore.all():
        raise InputError(
            f"{dataset.name}: none of its classes ({', '.join(unmatched[:8])}) is one of the detector's "
            f"({', '.join(classes[:8])}); join them with a class map"
        )
    joined = replace(dataset.with_objects(objects), classes=tuple(classes), ignore_classes={})
    return Relabelled(joined, unmatched)


def _require_applicable(entries: Mapping[str, str], dataset: Dataset, classes: Sequence[str]) -> None:
    for name, target in entries.items():
        for value, choices in ((name, [*dataset.classes, OTHERS]), (target, [*classes, IGNORE, DROP])):
            if find_class(value, choices) == NO_MATCH:
                raise InputError(f"{dataset.name}: class_map: {unknown_name('class', value, choices)}")
