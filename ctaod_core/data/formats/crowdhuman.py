"""CrowdHuman: `annotation_{split}.odgt`, one JSON object a line. The full-body box is the object's."""

import json
from pathlib import Path
from typing import Any

from ctaod_core.data.building import Record, build_dataset, from_xywh, object_record
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.files import read_lines, reading
from ctaod_core.data.formats import FORMATS, Format, Request
from ctaod_core.data.layout import ImageFinder, Tree


@FORMATS.register("crowdhuman")
class CrowdHuman(Format):
    def locate(self, tree: Tree) -> list[Path]:
        return tree.files(".odgt", starts='"gtboxes"')

    def read(self, request: Request) -> Dataset:
        path, rows = request.annotations, []
        finder = ImageFinder(
            [root / name for root in path.parents[:2] for name in ("Images", "images")], request.images
        )
        for record, line in read_lines(path):
            with reading(path, record):
                entry = json.loads(line)
                size = {side: int(entry[side]) for side in ("width", "height") if side in entry}
                objects = [_object(box) for box in entry["gtboxes"]]
                rows.append(
                    {
                        "id": str(entry["ID"]),
                        "path": finder.path(f"{entry['ID']}.jpg"),
                        "objects": objects,
                        **size,
                    }
                )
        return build_dataset(path, rows, ["person"], ignore_classes={"mask": None})


def _object(box: dict[str, Any]) -> Record:
    # `head_attr.ignore` is about the head alone.
    return object_record(
        from_xywh(box["fbox"]),
        str(box["tag"]),
        ignore=bool((box.get("extra") or {}).get("ignore")),
        crowd=box["tag"] != "person",
        visible=from_xywh(box["vbox"]) if "vbox" in box else None,
    )
