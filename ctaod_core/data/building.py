"""From a reader's plain records to a dataset."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import pyarrow as pa

from ctaod_core.data.dataset import SCHEMA, Dataset
from ctaod_core.errors import InputError

Box = Sequence[float]
Record = dict[str, Any]


def id_text(value: Any) -> str:
    """7, 7.0 and "7" are one id."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def from_xywh(values: Iterable[Any]) -> Box:
    numbers = [float(value) for value in values]
    if len(numbers) != 4:
        raise ValueError(f"a box has four numbers, not {len(numbers)}")
    left, top, width, height = numbers
    return left, top, left + width, top + height


def _checked_area(xyxy: Box) -> float:
    left, top, right, bottom = xyxy
    if not (0 <= right - left < math.inf and 0 <= bottom - top < math.inf):
        raise ValueError(f"its box (x1, y1, x2, y2) = {tuple(xyxy)} is not finite or has a negative size")
    return (right - left) * (bottom - top)


def object_record(
    xyxy: Box,
    label: str,
    *,
    ignore: bool = False,
    crowd: bool = False,
    area: float | None = None,
    visible: Box | None = None,
    visibility: float | None = None,
    truncation: float = 0.0,
) -> Record:
    """A crowd is always ignored. `visibility` defaults to the visible box's share of the whole."""
    whole = _checked_area(xyxy)
    if visibility is None:
        visibility = _checked_area(visible) / whole if visible and whole else 1.0
    area = whole if area is None else area
    if area < 0 or not math.isfinite(area + visibility + truncation):
        raise ValueError("its area is negative, or its area, visibility or truncation is not finite")
    return {
        "xyxy": xyxy,
        "visible": visible or xyxy,
        "label": label,
        "ignore": ignore or crowd,
        "crowd": crowd,
        "area": area,
        "visibility": visibility,
        "truncation": truncation,
    }


def _natural(name: str) -> list[Any]:
    """Orders frame2 before frame10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,18})", name))]


def build_dataset(
    name: object,
    images: Iterable[Record],
    classes: Iterable[str] = (),
    *,
    ignore_classes: Mapping[str, str | None] | None = None,
    category_ids: Mapping[str, str] | None = None,
    **about: bool,
) -> Dataset:
    """`images` are rows of `SCHEMA` with class names as labels; missing columns become null.

    `classes` is the format's own order. Others follow alphabetically, and category ids count from 1.
    """
    rows = sorted(images, key=lambda row: (_natural(row["id"]), row["id"]))
    if not rows:
        raise InputError(f"{name}: the dataset is empty: it lists no images")
    for first, second in pairwise(rows):
        if first["id"] == second["id"]:
            raise InputError(f"{name}: two images have the id '{first['id']}'")

    objects = [each for row in rows for each in row.setdefault("objects", [])]
    names = tuple(dict.fromkeys([*classes, *sorted({each["label"] for each in objects})]))
    labels = {label: index for index, label in enumerate(names)}
    ignored = {label: target for label, target in (ignore_classes or {}).items() if label in labels}
    for each in objects:
        each["ignore"] = each["ignore"] or each["label"] in ignored
        each["label"] = labels[each["label"]]
    scored = [label for label in names if label not in ignored]
    ids = category_ids or {str(number): label for number, label in enumerate(scored, start=1)}
    return Dataset(str(name), names, pa.Table.from_pylist(rows, SCHEMA), ignored, ids, format="", **about)
