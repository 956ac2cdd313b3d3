"""COCO instance annotations: https://cocodataset.org/#format-data"""

from pathlib import Path
from typing import Any

from ctaod_core.data.annotation_files import folder_holding, json_files, read_json, reading, relative_name
from ctaod_core.data.dataset import Dataset, build_dataset, object_record
from ctaod_core.data.formats import FORMATS, Format

_OTHER_TASKS = ("captions_", "person_keypoints_", "image_info_", "stuff_", "panoptic_")


@FORMATS.register("coco")
class Coco(Format):
    def locate(self, path: Path) -> list[Path]:
        files = json_files(path, ("[Aa]nnotations", ".", "*"), b"{")
        return [file for file in files if file == path or not file.name.startswith(_OTHER_TASKS)]

    def read(self, annotations: Path, images: Path | None) -> Dataset:
        document = read_json(annotations)
        categories = sorted(document["categories"], key=lambda category: str(category["id"]).zfill(20))
        labels = {str(category["id"]): label for label, category in enumerate(categories)}
        if len(labels) < len(categories):
            raise ValueError("two categories have the same id")

        rows: list[dict[str, Any]] = []
        for position, image in enumerate(document["images"]):
            with reading(annotations, f"images[{position}]"):
                size = {side: int(image[side]) for side in ("width", "height") if image.get(side)}
                name = relative_name(image["file_name"])
                rows.append({"id": str(image["id"]), "path": name, "objects": [], **size})

        by_id = {row["id"]: row for row in rows}
        for position, annotation in enumerate(document["annotations"]):
            with reading(annotations, f"annotations[{position}]"):
                image_id, category_id = str(annotation["image_id"]), str(annotation["category_id"])
                if image_id not in by_id:
                    raise ValueError(f"its image_id {image_id} is not among the images")
                if category_id not in labels:
                    raise ValueError(f"its category_id {category_id} is not among the categories")
                by_id[image_id]["objects"].append(_object(annotation, labels[category_id]))

        folder = images or folder_holding([row["path"] for row in rows], _image_folders(annotations))
        for row in rows:
            row["path"] = str(folder / row["path"])
        return build_dataset(str(annotations), (str(category["name"]) for category in categories), rows)


def _object(annotation: dict[str, Any], label: int) -> dict[str, Any]:
    left, top, width, height = map(float, annotation["bbox"])
    area = annotation.get("area")
    return object_record(
        (left, top, left + width, top + height),
        label,
        ignore=bool(int(annotation.get("iscrowd") or 0)),
        area=None if area is None else float(area),
    )


def _image_folders(annotations: Path) -> list[Path]:
    split = annotations.stem.rpartition("_")[2]
    beside, root = annotations.parent, annotations.parent.parent
    bases = (root, beside) if beside.name.lower() == "annotations" else (beside,)
    return [base / folder for base in bases for folder in (split, f"images/{split}", "images", "data", "")]
