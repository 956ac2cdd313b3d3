"""WIDER Pedestrian 2019: `Annotations/{split}_{list,bbox,ignore}.txt`, an image and its boxes a line."""

from pathlib import Path

from ctaod_core.data.building import Record, build_dataset, from_xywh, object_record
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.files import file_named, read_lines, reading
from ctaod_core.data.formats import FORMATS, Format, Request
from ctaod_core.data.layout import ImageFinder, Tree, words

_TRAINING_FOLDERS = ("sur_train", "ad_train/ad_01", "ad_train/ad_02", "ad_train/ad_03", "ad_train")


@FORMATS.register("wider-pedestrian")
class WiderPedestrian(Format):
    def locate(self, tree: Tree) -> list[Path]:
        return tree.files(".txt", r"/(train|val)_bbox\.txt")

    def read(self, request: Request) -> Dataset:
        path = request.annotations
        split = path.name.partition("_")[0]
        listed, ignored = (file_named(path.parent, f"{split}_{kind}.txt") for kind in ("list", "ignore"))
        objects: dict[str, list[Record]] = {line: [] for _, line in read_lines(listed)} if listed else {}
        for file, label in ((path, "pedestrian"), *([(ignored, "ignore")] if ignored else [])):
            for record, line in read_lines(file):
                with reading(file, record):
                    name, *numbers = line.split()
                    if listed and name not in objects:
                        raise ValueError(f"{name} is not in {listed.name}")
                    boxes = [from_xywh(numbers[start : start + 4]) for start in range(0, len(numbers), 4)]
                    objects.setdefault(name, []).extend(
                        object_record(box, label, crowd=label == "ignore") for box in boxes
                    )

        folders = _TRAINING_FOLDERS if "train" in words(path.name) else ("val_data",)
        roots = [request.images] if request.images else [path.parents[1], path.parents[1] / "Images"]
        finder = ImageFinder([root / folder for root in roots for folder in (*folders, "")])
        rows = [{"id": name, "path": finder.path(name), "objects": own} for name, own in objects.items()]
        return build_dataset(path, rows, ["pedestrian"], ignore_classes={"ignore": None})
