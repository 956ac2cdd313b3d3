"""Files of detections: COCO's results list, and CrowdHuman's .odgt."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from ctaod_core.data.building import id_text
from ctaod_core.data.class_maps import scored_classes
from ctaod_core.data.class_maps.coco_names import COCO_CLASSES, COCO_IDS
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.files import (
    collector_paused,
    malformed,
    read_bytes,
    read_json,
    read_lines,
    reading,
    suffix_of,
)
from ctaod_core.data.images import MAX_PIXELS
from ctaod_core.errors import InputError
from ctaod_core.metrics.predictions import Predictions, to_xywh


class _Entry(msgspec.Struct, gc=False):
    image_id: int | float | str
    category_id: int | float | str
    bbox: tuple[float, float, float, float]
    score: float


class Results(NamedTuple):
    predictions: Predictions
    classes: list[str]  # what the predictions' labels index
    sizes: dict[int, tuple[int, int]]  # height and width by row, where the file has them
    numbers: dict[str, str]  # the class that each category id in the file was taken for


def class_numbers(name: str, truth: Dataset) -> Mapping[str, str]:
    if name == "truth":
        return truth.category_ids
    classes = scored_classes(truth) if name == "index" else COCO_CLASSES
    return dict(zip(map(str, COCO_IDS if name == "coco91" else range(len(classes))), classes, strict=True))


def _rows_by_name(truth: Dataset, by_position: bool) -> dict[str, int]:
    """An image goes by its id; and, where that is unambiguous, by its file's name, stem or number."""
    ids = truth.table["id"].to_pylist()
    if by_position:
        # Another tool would count such names alphabetically or as they were listed, and not as we order them.
        if ids != sorted(ids) and not all(map(str.isdecimal, ids)):
            raise InputError(
                f"{truth.name}: its images have no one order to count them in; "
                f"give each detection its image's name, such as {ids[0]}, as the image_id"
            )
        return {str(row + 1): row for row in range(len(truth))}
    aliases: dict[str, set[int]] = {}
    for row, (own, path) in enumerate(zip(ids, truth.table["path"].to_pylist(), strict=True)):
        name = path.rpartition("/")[2]
        stem = name.rpartition(".")[0]
        # Where ids are numbers, a file's number is not used: it could be another image's id.
        names = [name, own.lstrip("0") or "0"] if own.isdecimal() else [name, stem, own.rpartition(".")[0]]
        for alias in names + ([stem] if not stem.isdecimal() else []):
            aliases.setdefault(alias, set()).add(row)
    return {alias: min(rows) for alias, rows in aliases.items() if len(rows) == 1} | dict(
        zip(ids, range(len(ids)), strict=True)
    )


@collector_paused()
def read_results(
    path: Path, truth: Dataset, *, numbering: str = "truth", by_position: bool = False
) -> Results:
    """`numbering` is truth, index, coco91 or coco80. A category may also be given by its name."""
    entries, sizes = _read_entries(path)
    rows, categories = _rows_by_name(truth, by_position), class_numbers(numbering, truth)
    classes = {name: label for label, name in enumerate(dict.fromkeys(categories.values()))}
    numbers = {}

    def row_of(value: Any) -> int:
        name = id_text(value)
        if (row := rows.get(name, rows.get(PureWindowsPath(name).name))) is None:
            raise ValueError(
                f"its image_id {name} is not an image of {truth.name}, whose first is "
                f"{truth.value('id', 0)}; if the ids count images from 1, pass --image-ids position"
            )
        return row

    def label_of(value: Any) -> int:
        name = id_text(value)
        if name not in categories and not (isinstance(value, str) and not name.lstrip("-").isdecimal()):
            raise ValueError(
                f"its category_id {name} is not among {', '.join(list(categories)[:12])}"
                f"{', ...' * (len(categories) > 12)}; say what the ids mean with --category-ids"
            )
        if name in categories:
            numbers[name] = categories[name]
        return classes.setdefault(categories.get(name, name), len(classes))

    image = _indices(path, [entry.image_id for entry in entries], row_of)
    label = _indices(path, [entry.category_id for entry in entries], label_of)
    xywh = np.fromiter(chain.from_iterable([entry.bbox for entry in entries]), np.float64).reshape(-1, 4)
    score = np.array([entry.score for entry in entries], np.float64)
    for position in np.flatnonzero(~np.isfinite(xywh.sum(1) + score) | (xywh[:, 2:].min(1) < 0))[:1]:
        raise InputError(
            f"{path}: detection {position}: its bbox {xywh[position].tolist()} or score {score[position]} "
            "is not finite, or has a negative size"
        )
    xyxy = np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]])
    known_sizes = {rows[name]: size for name, size in sizes.items() if name in rows}
    return Results(Predictions(image, xyxy, label, score), list(classes), known_sizes, numbers)


def _read_entries(path: Path) -> tuple[list[_Entry], dict[str, tuple[int, int]]]:
    if suffix_of(path.name) == ".odgt":
        document, sizes = _from_odgt(path)
    else:
        # Faster than building dictionaries, for the usual file. The rest of this function takes
        # any other, and names the record at fault.
        with suppress(msgspec.DecodeError, ValueError, RecursionError):
            return msgspec.json.decode(read_bytes(path), type=list[_Entry], strict=False), {}
        document, sizes = read_json(path), {}
    if isinstance(document, dict) and "annotations" in document:
        document = document["annotations"]
    if not isinstance(document, list):
        raise InputError(f"{path}: detections are a JSON list of image_id, category_id, bbox and score")
    entries: list[_Entry] = []
    try:
        entries.extend(msgspec.convert(entry, _Entry, strict=False) for entry in document)
    except msgspec.ValidationError as error:
        raise malformed(path, f"detection {len(entries)}", error) from error
    return entries, sizes


def _indices(path: Path, values: list[Any], find: Callable[[Any], int]) -> NDArray[np.int64]:
    found = dict.fromkeys(values, 0)
    for value in found:
        try:
            found[value] = find(value)
        except ValueError as error:
            raise malformed(path, f"detection {values.index(value)}", error) from error
    return np.fromiter(map(found.__getitem__, values), np.int64, len(values))


def _from_odgt(path: Path) -> tuple[list[dict[str, Any]], dict[str, tuple[int, int]]]:
    entries, sizes = [], {}
    for record, line in read_lines(path):
        with reading(path, record):
            image = json.loads(line)
            if "width" in image:
                height, width = sizes[str(image["ID"])] = int(image["height"]), int(image["width"])
                if min(height, width) < 1 or height * width > MAX_PIXELS:
                    raise ValueError(f"{width}x{height} is not the size of an image")
            entries += [
                {
                    "image_id": image["ID"],
                    "category_id": box.get("tag", 1),
                    "bbox": box["box"],
                    "score": box["score"],
                }
                for box in image["dtboxes"]
            ]
    return entries, sizes


def results_entries(dataset: Dataset, predictions: Predictions) -> Sequence[dict[str, Any]]:
    """In COCO's results form, with classes by name, since they are the detector's and not the dataset's."""
    ids = [
        int(name) if name.isdecimal() and name == str(int(name)) else name
        for name in dataset.table["id"].to_pylist()
    ]
    columns = predictions.image.tolist(), predictions.label.tolist(), to_xywh(predictions.xyxy).tolist()
    return [
        {"image_id": ids[row], "category_id": dataset.classes[label], "bbox": box, "score": score}
        for row, label, box, score in zip(*columns, predictions.score.tolist(), strict=True)
    ]
