"""Files of detections: COCO's results list, and CrowdHuman's .odgt."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctaod_core.data.class_maps import scored_classes
from ctaod_core.data.class_maps.coco_names import COCO_CLASSES, COCO_IDS
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.files import malformed, read_json, read_lines, reading, suffix_of
from ctaod_core.errors import InputError
from ctaod_core.metrics.predictions import Predictions, to_xywh


class Results(NamedTuple):
    predictions: Predictions
    classes: list[str]  # what the predictions' labels index
    sizes: dict[int, tuple[int, int]]  # height and width by row, where the file has them


def _numbering(name: str, truth: Dataset) -> Mapping[str, str]:
    if name == "truth":
        return truth.category_ids
    classes = scored_classes(truth) if name == "index" else COCO_CLASSES
    return dict(zip(map(str, COCO_IDS if name == "coco91" else range(len(classes))), classes, strict=True))


def _text(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _rows_by_name(truth: Dataset, by_position: bool) -> dict[str, int]:
    """An image goes by its id; and, where that is unambiguous, by its file's name, stem or number."""
    if by_position:
        return {str(row + 1): row for row in range(len(truth))}
    ids = truth.table["id"].to_pylist()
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


def read_results(
    path: Path, truth: Dataset, *, numbering: str = "truth", by_position: bool = False
) -> Results:
    """`numbering` is truth, index, coco91 or coco80. A category may also be given by its name."""
    entries, sizes = _from_odgt(path) if suffix_of(path.name) == ".odgt" else (read_json(path), {})
    if isinstance(entries, dict) and "annotations" in entries:
        entries = entries["annotations"]
    if not isinstance(entries, list):
        raise InputError(
            f"{path}: detections are a JSON list of objects with image_id, category_id, bbox and score"
        )
    rows, categories = _rows_by_name(truth, by_position), _numbering(numbering, truth)
    classes = dict.fromkeys(categories.values())

    def row_of(value: Any) -> int:
        name = _text(value)
        if (row := rows.get(name, rows.get(PureWindowsPath(name).name))) is None:
            raise ValueError(
                f"its image_id {name} is not an image of {truth.name}, whose first is "
                f"{truth.value('id', 0)}; if the ids count images from 1, pass --image-ids position"
            )
        return row

    def label_of(value: Any) -> int:
        name = _text(value)
        if name not in categories and not (isinstance(value, str) and not name.lstrip("-").isdecimal()):
            raise ValueError(
                f"its category_id {name} is not among {', '.join(list(categories)[:12])}"
                f"{', ...' * (len(categories) > 12)}; say what the ids mean with --category-ids"
            )
        classes.setdefault(name := categories.get(name, name))
        return list(classes).index(name)

    image, label = (
        _indices(path, entries, key, find) for key, find in (("image_id", row_of), ("category_id", label_of))
    )
    xywh, score = _numbers(path, entries, "bbox", (4,)), _numbers(path, entries, "score", ())
    for position in np.flatnonzero((xywh[:, 2:] < 0).any(1))[:1]:
        raise InputError(
            f"{path}: detection {position}: its bbox {xywh[position].tolist()} has a negative size"
        )
    xyxy = np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]])
    known_sizes = {rows[name]: size for name, size in sizes.items() if name in rows}
    return Results(Predictions(image, xyxy, label, score), list(classes), known_sizes)


def _indices(path: Path, entries: list[Any], key: str, find: Any) -> NDArray[np.int64]:
    found: dict[Any, int] = {}
    indices: list[int] = []
    try:
        for entry in entries:
            value = entry[key]
            if value not in found:
                found[value] = find(value)
            indices.append(found[value])
    except (KeyError, TypeError, ValueError) as error:
        raise malformed(path, f"detection {len(indices)}", error) from error
    return np.array(indices, np.int64)


def _numbers(path: Path, entries: list[Any], key: str, shape: tuple[int, ...]) -> NDArray[np.float64]:
    def convert(some: list[Any]) -> NDArray[np.float64]:
        values = np.array([entry[key] for entry in some], np.float64)
        if some and (values.shape[1:] != shape or not np.isfinite(values).all()):
            expected = "four finite numbers" if shape else "a finite number"
            raise ValueError(f"its {key} {str(some[0][key])[:80]} is not {expected}")
        return values.reshape(len(some), *shape)

    try:
        return convert(entries)
    except (KeyError, TypeError, ValueError, OverflowError):
        for position, entry in enumerate(entries):  # slowly, to find the record
            with reading(path, f"detection {position}"):
                convert([entry])
        raise


def _from_odgt(path: Path) -> tuple[list[dict[str, Any]], dict[str, tuple[int, int]]]:
    entries, sizes = [], {}
    for record, line in read_lines(path):
        with reading(path, record):
            image = json.loads(line)
            if "width" in image:
                sizes[str(image["ID"])] = int(image["height"]), int(image["width"])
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
