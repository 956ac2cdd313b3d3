"""COCO instance annotations (https://cocodataset.org/#format-data), and the loose exports of other tools."""

import re
from pathlib import Path
from typing import Any

from ctaod_core.data.building import Record, build_dataset, from_xywh, id_text, object_record
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.files import read_json, reading, stem_of
from ctaod_core.data.formats import FORMATS, Format, Request
from ctaod_core.data.layout import ImageFinder, Tree

# Categories alone count only where they fill the opening: Label Studio's notes.json has nothing else.
COCO_OPENING = r'(?s)^\{(.*"(images|annotations|licenses)"\s*:|(?=.{8000}).*"categories"\s*:)'
_OTHER_TASKS = ("captions_", "person_keypoints_", "image_info_", "stuff_", "panoptic_")


@FORMATS.register("coco")
class Coco(Format):
    rank = 2

    def locate(self, tree: Tree) -> list[Path]:
        files = tree.files(".json", starts=COCO_OPENING)
        return [file for file in files if file == tree.root or not file.name.startswith(_OTHER_TASKS)]

    def image_folders(self, annotations: Path) -> list[Path]:
        stem = stem_of(annotations)
        split = next(
            iter(re.findall(r"(?:trainval|training|train|validation|valid|val|testing|test)\d*", stem)),
            stem.rpartition("_")[2],
        )
        beside = annotations.parent
        bases = (beside.parent, beside) if beside.name.lower() == "annotations" else (beside,)
        return [
            base / folder for base in bases for folder in (split, f"images/{split}", "images", "data", "")
        ]

    def image_row(self, name: str, finder: ImageFinder) -> Record:
        return {"path": finder.path(name)}

    def read(self, request: Request) -> Dataset:
        path, document = request.annotations, read_json(request.annotations)
        if not isinstance(document, dict):
            raise ValueError("COCO annotations are one JSON object; a list is usually a file of detections")
        categories = sorted(document["categories"], key=lambda category: id_text(category["id"]).zfill(20))
        names = {id_text(category["id"]): str(category["name"]) for category in categories}
        if len(names) < len(categories):
            raise ValueError("two categories have the same id")

        finder = ImageFinder(self.image_folders(path), request.images)
        rows: list[Record] = []
        origins: dict[str, str] = {}
        for position, image in enumerate(document["images"]):
            with reading(path, f"images[{position}]"):
                name = image.get("im_name") or image["file_name"]
                size = {side: int(float(image[side])) for side in ("width", "height") if image.get(side)}
                rows.append(
                    {"id": id_text(image["id"]), "objects": [], **size, **self.image_row(name, finder)}
                )
                if origins.setdefault(rows[-1]["path"], name) != name:
                    raise ValueError(
                        f"'{name}' and '{origins[rows[-1]['path']]}' would be the same file here"
                    )

        by_id = {row["id"]: row for row in rows}
        for position, annotation in enumerate(document["annotations"]):
            with reading(path, f"annotations[{position}]"):
                image_id, category_id = id_text(annotation["image_id"]), id_text(annotation["category_id"])
                if image_id not in by_id:
                    raise ValueError(f"its image_id {image_id} is not among the images")
                if category_id not in names:
                    raise ValueError(f"its category_id {category_id} is not among the categories")
                by_id[image_id]["objects"].append(_object(annotation, names[category_id]))
        return build_dataset(path, rows, names.values(), category_ids=names)


def _object(annotation: dict[str, Any], label: str) -> Record:
    area, visible, visibility = (annotation.get(key) for key in ("area", "vis_bbox", "vis_ratio"))
    return object_record(
        from_xywh(annotation["bbox"]),
        label,
        ignore=bool(int(annotation.get("ignore") or 0)),
        crowd=bool(int(annotation.get("iscrowd") or 0)),
        area=None if area is None else float(area),
        visible=from_xywh(visible) if visible else None,
        visibility=None if visibility is None else float(visibility),
    )
