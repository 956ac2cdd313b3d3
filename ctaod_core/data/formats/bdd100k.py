"""BDD100K in its three layouts: det_20, the 2018 release, and the first one with a file per image."""

from pathlib import Path

from ctaod_core.data.building import build_dataset
from ctaod_core.data.class_maps import find_class
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.files import files_in, reading, stem_of
from ctaod_core.data.formats import FORMATS, Format, Request
from ctaod_core.data.layout import ImageFinder, Tree
from ctaod_core.data.scalabel import read_frames

_CLASSES = (
    *("pedestrian", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle"),
    *("traffic light", "traffic sign"),
)
# The official toolkit's rules.
_IGNORED_AS = {"other person": "pedestrian", "other vehicle": "car", "trailer": "truck"}
_COUNTED_AS = {"van": "car", "caravan": "car"}
_FRAME_LIST = r'(?s)^(\[\s*|\{.*"frames"\s*:\s*\[\s*)\{(?=.*"name"\s*:)(?=.*"(labels|attributes)"\s*:)'
_ONE_IMAGE = r'(?s)^\{(?=.*"frames"\s*:).*"objects"\s*:'


@FORMATS.register("bdd100k")
class Bdd100k(Format):
    rank = 1

    def locate(self, tree: Tree) -> list[Path]:
        return (
            tree.files(".json", "/det_20/", _FRAME_LIST)
            or tree.files(".json", "bdd100k_labels_images_", _FRAME_LIST)
            or tree.folders(".json", starts=_ONE_IMAGE)
            or tree.files(".json", starts=_FRAME_LIST)
        )

    def read(self, request: Request) -> Dataset:
        path, rows = request.annotations, []
        for file in files_in(path, ".json"):
            with reading(file):
                rows += read_frames(file, _IGNORED_AS)[0]

        split = path.name if path.is_dir() else stem_of(path).rpartition("_")[2]
        layouts = (f"images/100k/{split}", f"images/track/{split}", f"images/{split}")
        folders = [root / layout for root in path.parents[:3] for layout in layouts]
        finder = ImageFinder([*folders, path if path.is_dir() else path.parent], request.images)
        for row in rows:
            row["path"] = finder.find(row["id"].rpartition("/")[2]) or finder.path(row["id"])
            for each in row["objects"]:
                each["label"] = _COUNTED_AS.get(each["label"], each["label"])

        # The older releases say person, bike and motor; the order, and so the ids, stay the same.
        used = sorted({each["label"] for row in rows for each in row["objects"]})
        classes = [used[index] if (index := find_class(name, used)) >= 0 else name for name in _CLASSES]
        return build_dataset(path, rows, classes, ignore_classes=_IGNORED_AS)
