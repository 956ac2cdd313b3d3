"""Scalabel's frames, which BDD100K and SHIFT share."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from ctaod_core.data.building import Record, object_record
from ctaod_core.data.files import read_json, reading
from ctaod_core.data.layout import relative_name


def read_frames(path: Path, regions: Collection[str] = ()) -> tuple[list[Record], dict[str, Any]]:
    """Rows whose id is `video/name` or `name`, and the file's `config`. `regions` are crowd classes."""
    document = read_json(path)
    if isinstance(document, list):
        document = {"frames": document}
    elif "name" in document:  # BDD100K's first release: a file per image
        labels = [label for frame in document["frames"] for label in frame["objects"]]
        document = {"frames": [{**document, "labels": labels}]}
    rows = []
    for position, frame in enumerate(document["frames"]):
        with reading(path, f"frame {position}"):
            name = "/".join(relative_name(part) for part in (frame.get("videoName"), frame["name"]) if part)
            # Lanes and drivable areas are labels without a box.
            objects = [_object(label, regions) for label in frame.get("labels") or [] if label.get("box2d")]
            attributes = {key: str(value) for key, value in _attributes(frame).items()}
            if frame.get("videoName"):
                attributes["video"] = frame["videoName"]
            rows.append({"id": name, "attributes": attributes, "objects": objects})
    return rows, document.get("config") or {}


def _attributes(record: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in (record.get("attributes") or {}).items()}


def _object(label: dict[str, Any], regions: Collection[str]) -> Record:
    left, top, right, bottom = (float(label["box2d"][corner]) for corner in ("x1", "y1", "x2", "y2"))
    name, attributes = str(label["category"]), _attributes(label)
    crowd = name in regions or any(
        attributes.get(flag) in (True, "true", "True") for flag in ("crowd", "ignored")
    )
    return object_record((left, top, right + 1, bottom + 1), name, crowd=crowd)  # x2 and y2 are inclusive
