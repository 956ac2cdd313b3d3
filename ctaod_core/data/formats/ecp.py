"""EuroCity Persons: `{day,night}/labels/{split}/{city}/*.json`, with images under `img`."""

from pathlib import Path
from typing import Any

from ctaod_core.data.building import Record, build_dataset, object_record
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.files import files_in, read_json, reading, stem_of
from ctaod_core.data.formats import FORMATS, Format, Request
from ctaod_core.data.layout import ImageFinder, Tree, is_split_folder, swapped

_REGIONS = {"person-group-far-away": None, "rider+vehicle-group-far-away": "rider"}
_IGNORED_TAGS = {"sitting-lying", "behind-glass"}
# Tags give bands (10-40%, 40-80%, over 80%), not shares. Each band stands for its middle.
_BANDS = {">80": 0.9, ">40": 0.6, ">10": 0.25}


@FORMATS.register("ecp")
class Ecp(Format):
    def locate(self, tree: Tree) -> list[Path]:
        return tree.above(
            tree.folders(".json", starts=r'(?s)^\{(?=.*"children"\s*:).*"identity"\s*:'), is_split_folder
        )

    def read(self, request: Request) -> Dataset:
        path = request.annotations
        folder = path if path.is_dir() else path.parent
        finder = ImageFinder([*swapped(folder, "labels", "img"), folder], request.images)
        rows = []
        for file in files_in(path, ".json", depth=1):
            with reading(file):
                frame, objects = read_json(file), []
                size = {
                    side: int(frame.get(f"image{side}", usual))
                    for side, usual in (("width", 1920), ("height", 1024))
                }
                for position, child in enumerate(frame["children"]):
                    with reading(file, f"children[{position}]"):
                        # The benchmark counts a detection on a poster of a group as a false positive.
                        if not (child["identity"] in _REGIONS and "depiction" in child.get("tags", ())):
                            objects.append(_object(child))
            name = stem_of(file)
            image = finder.path(f"{file.parent.relative_to(folder).as_posix()}/{name}.png")
            attributes = {"city": name.rpartition("_")[0]}
            rows.append({"id": name, "path": image, "attributes": attributes, "objects": objects, **size})
        return build_dataset(path, rows, ["pedestrian", "rider"], ignore_classes=_REGIONS)


def _object(child: dict[str, Any]) -> Record:
    tags, identity = set(child.get("tags", ())), str(child["identity"])
    hidden, outside = (
        next((share for band, share in _BANDS.items() if kind + band in tags), 0.0)
        for kind in ("occluded", "truncated")
    )
    return object_record(
        [float(child[corner]) for corner in ("x0", "y0", "x1", "y1")],
        identity,
        ignore=identity == "pedestrian" and bool(tags & _IGNORED_TAGS),
        crowd="group" in identity,
        visibility=1 - hidden,
        truncation=outside,
    )
