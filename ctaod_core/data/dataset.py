"""The one Arrow schema that every reader produces."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from PIL import Image

from ctaod_core.data.containers import read_member, require_image_sized
from ctaod_core.data.files import reading
from ctaod_core.data.images import decode, image_digest
from ctaod_core.errors import InputError, unknown_name

ANY_CLASS = -1  # after relabelling: an ignore region that applies to every class

_BOX = pa.list_(pa.float64(), 4)
OBJECT = pa.struct(
    [
        ("xyxy", _BOX),
        ("visible", _BOX),  # the whole box, where the format has no visible one
        ("label", pa.int64()),
        ("ignore", pa.bool_()),
        ("crowd", pa.bool_()),  # an ignored region, not one ignored individual
        ("area", pa.float64()),
        ("visibility", pa.float64()),  # the share that nothing hides
        ("truncation", pa.float64()),  # the share outside the image
    ]
)
SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("path", pa.string()),
        ("member", pa.string()),  # the image's place inside `path`, if that is an archive or a video
        ("encoded", pa.large_binary()),  # the image itself, where it has no file
        ("width", pa.int64()),  # null until indexed, where the format gives no size
        ("height", pa.int64()),
        ("digest", pa.string()),  # of the encoded image; null until indexed
        ("attributes", pa.map_(pa.string(), pa.string())),
        ("objects", pa.list_(OBJECT)),
    ]
)


class Objects(NamedTuple):
    """Annotations as flat arrays, sorted by image."""

    image: NDArray[np.int64]  # row of the dataset
    xyxy: NDArray[np.float64]
    visible: NDArray[np.float64]
    label: NDArray[np.int64]
    ignore: NDArray[np.bool_]
    crowd: NDArray[np.bool_]
    area: NDArray[np.float64]
    visibility: NDArray[np.float64]
    truncation: NDArray[np.float64]

    def select(self, index: slice | NDArray[Any]) -> "Objects":
        return Objects._make(column[index] for column in self)


@dataclass(frozen=True, eq=False)
class Dataset:
    """One row per image, in id order. Boxes are 0-based xyxy in pixels of the original image."""

    name: str
    classes: tuple[str, ...]
    table: pa.Table
    # Classes that only mark what to ignore: for one other class, or with None for all.
    ignore_classes: Mapping[str, str | None] = field(default_factory=dict)
    category_ids: Mapping[str, str] = field(default_factory=dict)  # the class behind each id in results files
    format: str = ""
    labelled: bool = True
    synthetic: bool = False
    # Relative boxes whose image is absent: they are shares of its size, not pixels.
    unscaled: bool = False

    def __len__(self) -> int:
        return int(self.table.num_rows)

    @cached_property
    def objects(self) -> Objects:
        lists = self.table["objects"].combine_chunks()
        columns = [
            column.flatten().to_numpy().reshape(-1, 4)
            if column.type == _BOX
            else column.to_numpy(zero_copy_only=False)
            for column in lists.flatten().flatten()
        ]
        return Objects(np.repeat(np.arange(len(self)), pc.list_value_length(lists).to_numpy()), *columns)

    @cached_property
    def truth(self) -> Objects:
        """For scoring: a box of an ignore class bears the label that it applies to."""
        own = [self.ignore_classes.get(name, name) for name in self.classes]
        labels = [self.classes.index(name) if name in self.classes else ANY_CLASS for name in own]
        return self.objects._replace(label=np.array([*labels, ANY_CLASS])[self.objects.label])

    def objects_of(self, row: int) -> Objects:
        start, stop = np.searchsorted(self.objects.image, [row, row + 1])
        return self.objects.select(slice(start, stop))

    def value(self, column: str, row: int) -> Any:
        return self.table[column][row].as_py()

    def size(self, row: int) -> tuple[int, int]:
        """Height and width."""
        return self.value("height", row), self.value("width", row)

    def image_name(self, row: int) -> str:
        return ": ".join(filter(None, (self.value("path", row), self.value("member", row))))

    def encoded(self, row: int) -> bytes:
        embedded: bytes | None = self.value("encoded", row)
        if embedded is not None:
            return embedded
        if (member := self.value("member", row)) is not None:
            return read_member(self.value("path", row), member)
        with reading(path := Path(self.value("path", row))):
            require_image_sized(path.stat().st_size)
            encoded = path.read_bytes()
        if (known := self.value("digest", row)) and known != image_digest(encoded):
            raise InputError(
                f"{path}: not the image that was indexed; it has changed, or differs between machines"
            )
        return encoded

    def image(self, row: int, encoded: bytes | None = None) -> Image.Image:
        """The row's image, or `encoded` in its place, turned as its boxes expect."""
        return decode(self.encoded(row) if encoded is None else encoded, self.image_name(row), self.size(row))

    def take(self, rows: Iterable[int]) -> "Dataset":
        return replace(self, table=self.table.take(pa.array(rows, pa.int64())))

    def where(self, wanted: Mapping[str, Sequence[str]]) -> "Dataset":
        """The frames that have, for each attribute, one of its values."""
        keep = np.ones(len(self), bool)
        attributes = self.table["attributes"].combine_chunks()
        for name, values in wanted.items():
            column = pc.utf8_lower(pc.map_lookup(attributes, name.lower(), "first"))
            if not (known := set(column.drop_null().unique().to_pylist())):
                raise InputError(
                    f"{self.name}: {unknown_name('attribute', name, attributes.keys.unique().to_pylist())}"
                )
            for value in values:
                if value.lower() not in known:
                    raise InputError(f"{self.name}: {unknown_name(name, value, known)}")
            keep &= pc.is_in(column, pa.array([value.lower() for value in values])).to_numpy(
                zero_copy_only=False
            )
        if not keep.any():
            raise InputError(f"{self.name}: no frame has all of the attributes in `where`")
        return self.take(np.flatnonzero(keep))

    def with_columns(self, **columns: Any) -> "Dataset":
        table = self.table
        for name, values in columns.items():
            column = (
                values if isinstance(values, pa.ChunkedArray) else pa.array(values, SCHEMA.field(name).type)
            )
            table = table.set_column(SCHEMA.get_field_index(name), SCHEMA.field(name), column)
        return replace(self, table=table)

    def with_objects(self, objects: Objects) -> "Dataset":
        columns = [
            pa.FixedSizeListArray.from_arrays(column.ravel(), 4) if column.ndim == 2 else column
            for column in objects[1:]
        ]
        offsets = np.searchsorted(objects.image, np.arange(len(self) + 1)).astype(np.int32)
        flat = pa.StructArray.from_arrays(columns, fields=list(OBJECT))
        return self.with_columns(objects=pa.ListArray.from_arrays(offsets, flat))

    def to_table(self) -> pa.Table:
        """A table that `from_table` turns back into this dataset."""
        about = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "table"}
        return self.table.replace_schema_metadata({"ctaod": json.dumps(about)})

    @classmethod
    def from_table(cls, table: pa.Table) -> "Dataset":
        about = json.loads(table.schema.metadata[b"ctaod"])
        return cls(**{**about, "classes": tuple(about["classes"])}, table=table.cast(SCHEMA))


def concatenate(datasets: Sequence[Dataset]) -> Dataset:
    """The datasets must have the same classes."""
    name = " + ".join(dataset.name for dataset in datasets)
    table = pa.concat_tables([dataset.table for dataset in datasets])
    return Dataset(name, datasets[0].classes, table, synthetic=any(dataset.synthetic for dataset in datasets))
