"""WiderPerson: `Annotations/{id}.jpg.txt` with a count and then `class x1 y1 x2 y2` a line."""

from pathlib import Path

from ctaod_core.data.building import Record, build_dataset, object_record
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.files import files_in, read_lines, reading, stem_of
from ctaod_core.data.formats import FORMATS, Format, Request
from ctaod_core.data.layout import ImageFinder, Tree, files_of_split

_CLASSES = {"1": "pedestrian", "2": "rider", "3": "partially visible", "4": "ignore region", "5": "crowd"}
_REGIONS = ("ignore region", "crowd")


def _image_id(file: Path) -> str:
    return stem_of(file).rpartition(".")[0] or stem_of(file)


@FORMATS.register("widerperson")
class WiderPerson(Format):
    rank = 1

    def locate(self, tree: Tree) -> list[Path]:
        return tree.folders(".txt", r"\.jpg\.txt", starts=r"^\d+\s*(\n|$)")

    def read(self, request: Request) -> Dataset:
        path = request.annotations
        root = (path if path.is_dir() else path.parent).parent
        finder = ImageFinder([root / "Images"], request.images)
        rows = [
            {"id": _image_id(file), "path": finder.path(f"{_image_id(file)}.jpg"), "objects": _objects(file)}
            for file in files_of_split(files_in(path, ".txt"), request.split, [root], _image_id)
        ]
        return build_dataset(path, rows, _CLASSES.values(), ignore_classes=dict.fromkeys(_REGIONS))


def _objects(file: Path) -> list[Record]:
    lines, objects = read_lines(file), []
    with reading(file):
        if not lines or int(lines[0][1]) != len(lines) - 1:
            raise ValueError(
                f"its first line is not the number of its boxes, {max(len(lines) - 1, 0)}; is it cut short?"
            )
    for record, line in lines[1:]:
        with reading(file, record):
            label, *box = line.split()
            if label not in _CLASSES or len(box) != 4:
                raise ValueError("a label is a class from 1 to 5 and four coordinates")
            objects.append(
                object_record(
                    [float(value) for value in box], _CLASSES[label], crowd=_CLASSES[label] in _REGIONS
                )
            )
    return objects
