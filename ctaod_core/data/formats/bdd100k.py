"""BDD100K labels as one list of frames: the 2018 release and det_20."""

from pathlib import Path
from typing import Any

from ctaod_core.data.annotation_files import folder_holding, json_files, read_json, reading, relative_name
from ctaod_core.data.dataset import Dataset, build_dataset, object_record
from ctaod_core.data.formats import FORMATS, Format

# The official toolkit's rules: which class these count as, and whether as ignore regions.
_MERGED = {
    "other person": ("pedestrian", True),
    "other vehicle": ("car", True),
    "trailer": ("truck", True),
    "van": ("car", False),
    "caravan": ("car", False),
}


@FORMATS.register("bdd100k")
class Bdd100k(Format):
    def locate(self, path: Path) -> list[Path]:
        return json_files(path, ("labels/det_20", "labels"), b"[")

    def read(self, annotations: Path, images: Path | None) -> Dataset:
        classes: dict[str, int] = {}
        rows: list[dict[str, Any]] = []
        for position, frame in enumerate(read_json(annotations)):
            with reading(annotations, f"frame {position}"):
                name = relative_name(frame["name"])
                if frame.get("videoName"):
                    name = relative_name(f"{frame['videoName']}/{name}")
                # Lanes and drivable areas are labels without a box.
                boxed = [label for label in frame.get("labels") or [] if label.get("box2d")]
                attributes = {key: str(value) for key, value in _attributes(frame).items()}
                objects = [_object(label, classes) for label in boxed]
                rows.append({"id": name, "attributes": attributes, "objects": objects})

        split = annotations.stem.rpartition("_")[2]
        roots = [parent for parent in annotations.parents[:3] if (parent / "images").is_dir()]
        layouts = (f"images/100k/{split}", f"images/{split}", "images")
        candidates = [root / layout for root in roots for layout in layouts] + [annotations.parent]
        folder = images or folder_holding([row["id"] for row in rows], candidates)
        return build_dataset(
            str(annotations), classes, ({**row, "path": str(folder / row["id"])} for row in rows)
        )


def _attributes(record: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in (record.get("attributes") or {}).items()}


def _object(label: dict[str, Any], classes: dict[str, int]) -> dict[str, Any]:
    name, ignore = _MERGED.get(label["category"], (label["category"], False))
    left, top, right, bottom = (float(label["box2d"][corner]) for corner in ("x1", "y1", "x2", "y2"))
    return object_record(
        (left, top, right + 1, bottom + 1),  # x2 and y2 are inclusive
        classes.setdefault(name, len(classes)),
        ignore=ignore or bool(_attributes(label).get("crowd")),
    )
