"""Cityscapes. It ships no boxes, so they come from the instance masks or, without any, the polygons."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from ctaod_core.data.building import Record, build_dataset, object_record
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.files import files_in, read_bytes, read_json, reading
from ctaod_core.data.formats import FORMATS, Format, Request
from ctaod_core.data.images import opened
from ctaod_core.data.layout import ImageFinder, Tree, is_split_folder
from ctaod_core.errors import InputError

_MASK, _POLYGONS = "_gtFine_instanceIds", "_gtFine_polygons"
_CLASSES = {
    24: "person",
    25: "rider",
    26: "car",
    27: "truck",
    28: "bus",
    31: "train",
    32: "motorcycle",
    33: "bicycle",
}
_NOT_EVALUATED = {29: "caravan", 30: "trailer"}
_FIRST_INSTANCE = 1000  # below it, a pixel has a bare class id: a crowd


def image_name(frame: str) -> str:
    """`frame` starts with city_sequence_frame."""
    city, sequence, number = frame.split("_")[:3]
    return f"{city}/{city}_{sequence}_{number}_leftImg8bit.png"


@FORMATS.register("cityscapes")
class Cityscapes(Format):
    def locate(self, tree: Tree) -> list[Path]:
        return tree.above(tree.folders(".png", _MASK) or tree.folders(".json", _POLYGONS), is_split_folder)

    def read(self, request: Request) -> Dataset:
        path = request.annotations
        masks, polygons = (
            [file for file in files_in(path, suffix, depth=2) if marker.lower() in file.name.lower()]
            for suffix, marker in ((".png", _MASK), (".json", _POLYGONS))
        )
        if not (masks or polygons):
            raise InputError(f"{path}: it has neither *{_MASK}.png nor *{_POLYGONS}.json files")
        split = (masks or polygons)[0].parents[1]
        finder = ImageFinder([split.parent.parent / "leftImg8bit" / split.name], request.images)
        with ThreadPoolExecutor() as pool:
            rows = list(
                pool.map(_from_mask, masks, map(read_bytes, masks))
                if masks
                else map(_from_polygons, polygons)
            )
        for row in rows:
            row["path"] = finder.path(image_name(row["id"]))
        return build_dataset(
            path, rows, _CLASSES.values(), ignore_classes=dict.fromkeys(_NOT_EVALUATED.values())
        )


def _from_mask(mask: Path, encoded: bytes) -> Record:
    from scipy import ndimage

    with opened(encoded, str(mask)) as image:
        if not image.mode.startswith("I"):
            raise InputError(f"{mask}: not a 16-bit image: converting it has destroyed the instance ids")
        ids = np.asarray(image).astype(np.uint16)
    names, objects = _CLASSES | _NOT_EVALUATED, []
    for value, window in enumerate(ndimage.find_objects(ids), start=1):
        label = value // _FIRST_INSTANCE or value
        if window is not None and label in names:
            box = window[1].start, window[0].start, window[1].stop, window[0].stop
            area = int((ids[window] == value).sum())
            objects.append(object_record(box, names[label], crowd=value < _FIRST_INSTANCE, area=area))
    return _row(mask, objects, ids.shape[1], ids.shape[0])


def _from_polygons(path: Path) -> Record:
    """Unlike a mask's, these boxes include what later polygons hide."""
    with reading(path):
        frame, objects = read_json(path), []
        width, height = int(frame["imgWidth"]), int(frame["imgHeight"])
        for position, entry in enumerate(frame["objects"]):
            with reading(path, f"objects[{position}]"):
                label = entry["label"].removesuffix("group")
                if label in (_CLASSES | _NOT_EVALUATED).values() and not entry.get("deleted"):
                    points = np.array(entry["polygon"], float)
                    box = np.hstack([points.min(0), points.max(0) + 1]).clip(0, [width, height] * 2)
                    objects.append(object_record(box.tolist(), label, crowd=label != entry["label"]))
    return _row(path, objects, width, height)


def _row(path: Path, objects: list[Record], width: int, height: int) -> Record:
    frame = "_".join(path.name.split("_")[:3])
    attributes = {"city": frame.partition("_")[0]}
    return {"id": frame, "attributes": attributes, "objects": objects, "width": width, "height": height}
