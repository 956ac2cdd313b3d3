"""What a dataset holds, and what is wrong with it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa

from ctaod_core.data.dataset import Dataset
from ctaod_core.data.indexing import index_dataset, missing_files, scan_image
from ctaod_core.errors import InputError
from ctaod_core.metrics.overlap import box_area, overlaps

_MAX_ATTRIBUTE_VALUES = 12  # more than this is a measurement or an id, not a condition


def counts(datasets: Sequence[Dataset]) -> dict[str, Any]:
    """Objects are the boxes that are not ignored; an overlap is a pair of them with an IoU over 0.5."""
    classes: Counter[str] = Counter()
    attributes: dict[str, Counter[str]] = {}
    images = boxes = objects = pairs = empty = 0
    for dataset in datasets:
        every, counted = dataset.objects, dataset.objects.select(~dataset.objects.ignore)
        classes.update(
            dict(
                zip(
                    dataset.classes,
                    np.bincount(every.label, minlength=len(dataset.classes)).tolist(),
                    strict=True,
                )
            )
        )
        near = overlaps(counted.xyxy, counted.image, counted.xyxy, counted.image)
        pairs += int(((near.first < near.second) & (near.iou > 0.5)).sum())
        images, boxes, objects = images + len(dataset), boxes + len(every.label), objects + len(counted.label)
        empty += len(dataset) - len(np.unique(every.image))
        for frame in dataset.table["attributes"].drop_null().to_pylist():
            for name, value in frame:
                attributes.setdefault(name, Counter())[value] += 1
    return {
        "images": images,
        "boxes": boxes,
        "ignored": boxes - objects,
        "classes": dict((+classes).most_common()),
        "images_without_boxes": empty,
        "objects_per_image": objects / images,
        "overlaps_per_image": pairs / images,
        "attributes": {
            name: dict(own.most_common())
            for name, own in attributes.items()
            if len(own) <= _MAX_ATTRIBUTE_VALUES
        },
    }


def present_rows(dataset: Dataset) -> list[int]:
    missing = set(missing_files(dataset))
    return [row for row, path in enumerate(dataset.table["path"].to_pylist()) if path not in missing]


def spread(rows: list[int], count: int | None) -> list[int]:
    """At most `count` of them, evenly spaced."""
    return (
        rows
        if count is None or len(rows) <= count
        else [rows[index * len(rows) // count] for index in range(count)]
    )


def problems(dataset: Dataset, images_to_open: int | None) -> Iterator[str]:
    if missing := missing_files(dataset):
        yield f"{len(missing)} of {len(dataset)} images are missing, such as {missing[0]}"

    def check(row: int) -> tuple[int, int] | str:
        try:
            return index_dataset(dataset.take([row]), pa.Table.from_pylist([scan_image(dataset, row)])).size(
                0
            )
        except InputError as error:
            return str(error)

    sizes = np.column_stack([dataset.table[side].to_numpy() for side in ("height", "width")]).astype(float)
    rows = spread(present_rows(dataset), images_to_open)
    with ThreadPoolExecutor() as pool:
        for row, found in zip(rows, pool.map(check, rows), strict=True):
            if isinstance(found, str):
                yield found
            else:
                sizes[row] = found

    objects = dataset.objects
    beyond = (objects.xyxy[:, :2] >= sizes[objects.image, ::-1]).any(1) | (objects.xyxy[:, 2:] < 0).any(1)
    repeated = np.ones(len(objects.label), bool)
    repeated[
        np.unique(np.column_stack([objects.image, objects.label, objects.xyxy]), axis=0, return_index=True)[1]
    ] = False
    faults = {
        "have no area": box_area(objects.xyxy) == 0,
        "lie outside their image": beyond,
        "repeat another box": repeated,
    }
    for fault, flags in faults.items():
        if flags.any():
            first = dataset.value("id", objects.image[flags.argmax()])
            yield f"{dataset.name}: {flags.sum()} boxes {fault}, such as one of image {first}"
