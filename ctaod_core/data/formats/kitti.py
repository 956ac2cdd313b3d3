"""KITTI object labels: one text file per image in `label_2`, beside `image_2`."""

from pathlib import Path
from typing import Any

from ctaod_core.data.annotation_files import files_in, images_by_stem, read_bytes, reading
from ctaod_core.data.dataset import ANY_CLASS, Dataset, build_dataset, object_record
from ctaod_core.data.formats import FORMATS, Format

_CLASSES = ("Car", "Van", "Truck", "Pedestrian", "Person_sitting", "Cyclist", "Tram", "Misc")
_COLUMNS = (15, 16)  # results add a score


@FORMATS.register("kitti")
class Kitti(Format):
    def locate(self, path: Path) -> list[Path]:
        candidates = (path, path / "label_2", path / "training" / "label_2")
        return [folder for folder in candidates if folder.name == "label_2" and folder.is_dir()]

    def read(self, annotations: Path, images: Path | None) -> Dataset:
        folder = images or annotations.parent / "image_2"
        found = images_by_stem([folder])
        classes = list(_CLASSES)
        rows = []
        for file in files_in(annotations, ".txt"):
            with reading(file):
                lines = read_bytes(file).decode("utf-8-sig").splitlines()
            objects = []
            for number, line in enumerate(lines, start=1):
                if line.strip():
                    with reading(file, f"line {number}"):
                        objects.append(_object(line.split(), classes))
            image = found.get(file.stem, folder / f"{file.stem}.png")
            rows.append({"id": file.stem, "path": str(image), "objects": objects})
        return build_dataset(str(annotations), classes, rows)


def _object(columns: list[str], classes: list[str]) -> dict[str, Any]:
    if len(columns) not in _COLUMNS:
        raise ValueError(f"a KITTI label has 15 columns separated by spaces, not {len(columns)}")
    name, box = columns[0].capitalize(), [float(value) for value in columns[4:8]]
    if name == "Dontcare":
        return object_record(box, ANY_CLASS, ignore=True)
    if name not in classes:
        classes.append(name)
    return object_record(box, classes.index(name))
