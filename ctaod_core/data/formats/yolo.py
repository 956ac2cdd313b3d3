"""YOLO text: `class cx cy w h` as shares of the image, beside it or under `labels/` mirroring `images/`."""

from pathlib import Path
from typing import Any

from ctaod_core.data.building import Record, build_dataset, object_record
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.files import (
    depend_on,
    files_in,
    listing,
    read_lines,
    read_yaml,
    reading,
    stem_of,
    suffix_of,
)
from ctaod_core.data.formats import FORMATS, Format, Request
from ctaod_core.data.images import file_size
from ctaod_core.data.layout import ImageFinder, Tree, files_of_split, image_names, is_split_folder, swapped

_NOT_LABELS = {"classes", "labels", "readme", "train", "val", "valid", "test"}
_MAX_CLASSES = 100_000
_SLACK = 0.5  # how far a share may lie outside 0 to 1 before it is taken for pixels


@FORMATS.register("yolo")
class Yolo(Format):
    rank = 4

    def locate(self, tree: Tree) -> list[Path]:
        return tree.folders(".txt", starts=r"^\d+(\.0*|\.\d+e\+\d+)?([ \t,]+[-+.\deE]+){4}")

    def read(self, request: Request) -> Dataset:
        path = request.annotations
        folder = path if path.is_dir() else path.parent
        candidates = (
            [request.images]
            if request.images
            else [*swapped(folder, "labels", "images"), folder, folder.parent]
        )
        home = next((each for each in candidates if image_names(each)), candidates[0])
        finder, (names, has_keypoints) = ImageFinder([home]), _description(folder)

        # An image without a label file has no objects.
        images: dict[Path, Path | None] = {home / name: None for name in image_names(home) if path.is_dir()}
        for label in files_in(path, ".txt"):
            name = f"{stem_of(label)}.jpg"
            if name.lower().partition(".")[0] not in _NOT_LABELS or finder.find(name):
                images[Path(finder.path(name))] = label
        split = None if path.is_file() or is_split_folder(folder) else request.split
        rows: list[Record] = []
        for image in files_of_split(list(images), split, [folder.parent]):
            row: Record = {"id": stem_of(image), "path": str(image), "objects": []}
            if depend_on(image).is_file():
                row["height"], row["width"] = file_size(image)
            for record, line in read_lines(file) if (file := images[image]) else []:
                with reading(file or path, record):
                    columns = line.split()[: 5 if has_keypoints else None]
                    row["objects"].append(_object(columns, names, row.get("width", 1), row.get("height", 1)))
            rows.append(row)

        used = [int(each["label"]) for row in rows for each in row["objects"] if not names]
        names = names or {number: str(number) for number in range(max(used, default=0) + 1)}
        ids = {str(number): name for number, name in names.items()}
        unscaled = not all("width" in row for row in rows)
        return build_dataset(path, rows, names.values(), category_ids=ids, unscaled=unscaled)


def _description(folder: Path) -> tuple[dict[int, str], bool]:
    """The class names from the nearest file that has any, and whether keypoints follow each box."""
    roots = [root.parent for root in swapped(folder, "labels", "labels")]
    for place in (folder, *folder.parents[: 2 if roots else 1]):
        for file in (place / name for name in listing(place).files):
            if suffix_of(file.name) in (".names", ".labels") or file.name.lower() == "classes.txt":
                return dict(enumerate(line for _, line in read_lines(file))), False
            if (
                suffix_of(file.name) in (".yaml", ".yml")
                and isinstance(data := read_yaml(file), dict)
                and "names" in data
            ):
                with reading(file, "names"):
                    return _numbered(data["names"]), "kpt_shape" in data
    return {}, False


def _numbered(names: dict[Any, Any] | list[Any]) -> dict[int, str]:
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not (isinstance(names, dict) and all(isinstance(name, str | int | float) for name in names.values())):
        raise ValueError("it is a list of names, or a mapping from numbers to names")
    return dict(sorted((int(number), str(name)) for number, name in names.items()))


def _object(columns: list[str], names: dict[int, str], width: int, height: int) -> Record:
    label, *values = map(float, columns)
    if not label.is_integer() or int(label) not in (names or range(_MAX_CLASSES)):
        raise ValueError(f"there is no class {label:g}" + (f" among the {len(names)} names" if names else ""))
    if len(values) in (4, 5):  # a fifth is a score
        x, y, w, h = values = values[:4]
        box = [x - w / 2, y - h / 2, x + w / 2, y + h / 2]
    elif len(values) >= 6 and len(values) % 2 == 0:  # a polygon
        box = [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
    else:
        raise ValueError(
            f"a label is a class and four numbers, or a polygon; this one has {len(values)} numbers"
        )
    if not all(-_SLACK <= value <= 1 + _SLACK for value in values):
        raise ValueError("its numbers are not all shares of the image between 0 and 1")
    xyxy = [share * side for share, side in zip(box, (width, height) * 2, strict=True)]
    return object_record(xyxy, names.get(int(label), str(int(label))))
