"""The one Arrow schema that every reader produces."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctaod_core.errors import InputError

ANY_CLASS = -1  # the label of an ignore region that applies to every class

_BOX = pa.list_(pa.float64(), 4)
OBJECT = pa.struct(
    [("xyxy", _BOX), ("visible", _BOX), ("label", pa.int64()), ("ignore", pa.bool_()), ("area", pa.float64())]
)
SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("path", pa.string()),
        ("encoded", pa.large_binary()),  # the image itself, where it has no file
        ("width", pa.int64()),  # null until indexed, where the format gives no size
        ("height", pa.int64()),
        ("digest", pa.string()),  # of the encoded image; null until indexed
        ("attributes", pa.map_(pa.string(), pa.string())),
        ("objects", pa.list_(OBJECT)),
    ]
)

Box = Sequence[float]


class Objects(NamedTuple):
    """Annotations as flat arrays, sorted by image."""

    image: NDArray[np.int64]  # row of the dataset
    xyxy: NDArray[np.float64]
    visible: NDArray[np.float64]
    label: NDArray[np.int64]
    ignore: NDArray[np.bool_]
    area: NDArray[np.float64]

    def select(self, index: slice | NDArray[Any]) -> "Objects":
        return Objects._make(field[index] for field in self)


@dataclass(frozen=True, eq=False)
class Dataset:
    """One row per image, in id order. Boxes are 0-based xyxy in pixels of the original image."""

    name: str
    classes: tuple[str, ...]
    table: pa.Table
    synthetic: bool = False

    def __len__(self) -> int:
        return int(self.table.num_rows)

    @cached_property
    def objects(self) -> Objects:
        lists = self.table["objects"].combine_chunks()
        flat = lists.flatten()
        image = np.repeat(np.arange(len(self)), pc.list_value_length(lists).to_numpy())
        xyxy, visible = (flat.field(name).flatten().to_numpy().reshape(-1, 4) for name in ("xyxy", "visible"))
        label, ignore, area = (
            flat.field(name).to_numpy(zero_copy_only=False) for name in ("label", "ignore", "area")
        )
        return Objects(image, xyxy, visible, label, ignore, area)

    def objects_of(self, row: int) -> Objects:
        start, stop = np.searchsorted(self.objects.image, [row, row + 1])
        return self.objects.select(slice(start, stop))

    def value(self, column: str, row: int) -> Any:
        return self.table[column][row].as_py()

    def size(self, row: int) -> tuple[int, int]:
        """Height and width."""
        return self.value("height", row), self.value("width", row)

    def encoded(self, row: int) -> bytes:
        embedded: bytes | None = self.value("encoded", row)
        if embedded is not None:
            return embedded
        path = self.value("path", row)
        try:
            return Path(path).read_bytes()
        except OSError as error:
            raise InputError(f"{path}: cannot read this image of {self.name}: {error.strerror}") from error

    def take(self, rows: Iterable[int]) -> "Dataset":
        return replace(self, table=self.table.take(pa.array(rows, pa.int64())))

    def with_columns(self, **columns: Any) -> "Dataset":
        table = self.table
        for name, values in columns.items():
            field = SCHEMA.field(name)
            table = table.set_column(SCHEMA.get_field_index(name), field, pa.array(values, field.type))
        return replace(self, table=table)

    def with_objects(self, objects: Objects, classes: Sequence[str]) -> "Dataset":
        boxes = [pa.FixedSizeListArray.from_arrays(box.ravel(), 4) for box in (objects.xyxy, objects.visible)]
        flat = pa.StructArray.from_arrays(
            [*boxes, objects.label, objects.ignore, objects.area], fields=list(OBJECT)
        )
        offsets = np.searchsorted(objects.image, np.arange(len(self) + 1)).astype(np.int32)
        changed = self.with_columns(objects=pa.ListArray.from_arrays(offsets, flat))
        return replace(changed, classes=tuple(classes))

    def to_table(self) -> pa.Table:
        """A table that `from_table` turns back into this dataset."""
        about = {"name": self.name, "classes": self.classes, "synthetic": self.synthetic}
        return self.table.replace_schema_metadata({"ctaod": json.dumps(about)})

    @classmethod
    def from_table(cls, table: pa.Table) -> "Dataset":
        about = json.loads(table.schema.metadata[b"ctaod"])
        return cls(about["name"], tuple(about["classes"]), table.cast(SCHEMA), about["synthetic"])


def object_record(
    xyxy: Box, label: int, *, ignore: bool = False, area: float | None = None, visible: Box | None = None
) -> dict[str, Any]:
    left, top, right, bottom = xyxy
    if not (0 <= right - left < np.inf and 0 <= bottom - top < np.inf):
        raise ValueError(f"its box (x1, y1, x2, y2) = {tuple(xyxy)} is not finite or has a negative size")
    area = (right - left) * (bottom - top) if area is None else area
    return {"xyxy": xyxy, "visible": visible or xyxy, "label": label, "ignore": ignore, "area": area}


def build_dataset(
    name: str, classes: Iterable[str], images: Iterable[Mapping[str, Any]], *, synthetic: bool = False
) -> Dataset:
    """`images` are rows of `SCHEMA`; missing columns become null."""
    rows = list(images)
    if not rows:
        raise InputError(f"{name}: the dataset is empty: it lists no images")
    numeric = all(row["id"].isdecimal() for row in rows)
    rows.sort(key=lambda row: int(row["id"]) if numeric else row["id"])
    for first, second in pairwise(rows):
        if first["id"] == second["id"]:
            raise InputError(f"{name}: two images have the id '{first['id']}'")
    return Dataset(name, tuple(classes), pa.Table.from_pylist(rows, SCHEMA), synthetic)


def concatenate(datasets: Sequence[Dataset]) -> Dataset:
    """The datasets must have the same classes."""
    name = " + ".join(dataset.name for dataset in datasets)
    table = pa.concat_tables([dataset.table for dataset in datasets])
    return Dataset(name, datasets[0].classes, table, any(dataset.synthetic for dataset in datasets))
