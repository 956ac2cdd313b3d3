"""CityPersons: `anno_*.mat`, the evaluation's `val_gt.json`, or Cityscapes' `gtBboxCityPersons`."""

from collections.abc import Iterable
from pathlib import Path

from ctaod_core.data.building import Record, build_dataset, from_xywh, object_record
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.files import files_in, read_json, read_matlab, reading, suffix_of
from ctaod_core.data.formats import FORMATS, Request
from ctaod_core.data.formats.cityscapes import image_name
from ctaod_core.data.formats.coco import Coco
from ctaod_core.data.layout import ImageFinder, Tree, is_split_folder, words

# In the order of their numbers in the .mat files. Only pedestrians count.
_CLASSES = ("ignore", "pedestrian", "rider", "sitting person", "person (other)", "person group")
_REGIONS = ("ignore", "person group")
_PER_IMAGE = "_gtBboxCityPersons"


def _split(path: Path) -> str:
    return next((split for split in ("train", "test") if split in words(path.name)), "val")


@FORMATS.register("citypersons")
class CityPersons(Coco):
    rank = 1

    def locate(self, tree: Tree) -> list[Path]:
        return (
            tree.files(".mat", r"/anno_\w+\.mat")
            or tree.above(tree.folders(".json", _PER_IMAGE), is_split_folder)
            or tree.files(".json", starts=r'"im_name"\s*:\s*"\w+_leftImg8bit')
        )

    def image_folders(self, annotations: Path) -> list[Path]:
        return [root / "leftImg8bit" / _split(annotations) for root in annotations.parents[:4]]

    def image_row(self, name: str, finder: ImageFinder) -> Record:
        return {"path": finder.path(image_name(name)), "attributes": {"city": name.partition("_")[0]}}

    def read(self, request: Request) -> Dataset:
        path = request.annotations
        is_matlab = suffix_of(path.name) == ".mat"
        if path.is_file() and not is_matlab and _PER_IMAGE not in path.name:
            return super().read(request)
        frames = _from_matlab(path) if is_matlab else _from_files(path)
        finder = ImageFinder(self.image_folders(path), request.images)
        # Numbered from 1 in the order of their names, as the evaluation script's detections are.
        rows = [
            {
                "id": str(number),
                "objects": frames[name],
                "width": 2048,
                "height": 1024,
                **self.image_row(name, finder),
            }
            for number, name in enumerate(sorted(frames), start=1)
        ]
        ignored = {name: None for name in _CLASSES if name != "pedestrian"}
        return build_dataset(path, rows, ["pedestrian"], ignore_classes=ignored)


def _object(label: str, whole: Iterable[float], visible: Iterable[float]) -> Record:
    if label not in _CLASSES:
        raise ValueError(f"'{label}' is not one of CityPersons' labels")
    return object_record(from_xywh(whole), label, crowd=label in _REGIONS, visible=from_xywh(visible))


def _from_matlab(path: Path) -> dict[str, list[Record]]:
    variables = [value for name, value in read_matlab(path).items() if name.startswith("anno_")]
    if not variables:
        raise ValueError("it has no variable anno_train_aligned or anno_val_aligned")
    frames = {}
    for number, cell in enumerate(variables[0].ravel(), start=1):
        with reading(path, f"image {number}"):
            # The type varies by image, and a width times a height can overflow it.
            rows = cell["bbs"].item().astype(float).reshape(-1, 10)
            frames[str(cell["im_name"].item().item())] = [
                _object(_CLASSES[int(row[0])], row[1:5], row[6:]) for row in rows
            ]
    return frames


def _from_files(folder: Path) -> dict[str, list[Record]]:
    frames: dict[str, list[Record]] = {}
    for file in files_in(folder, ".json", depth=1):
        with reading(file):
            entries = read_json(file)["objects"]
        frames[file.name] = []
        for position, entry in enumerate(entries):
            with reading(file, f"objects[{position}]"):
                frames[file.name].append(_object(entry["label"], entry["bbox"], entry["bboxVis"]))
    return frames
