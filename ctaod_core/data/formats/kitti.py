"""KITTI object labels: one text file per image in `label_2`, beside `image_2`."""

from pathlib import Path

from ctaod_core.data.building import Record, build_dataset, object_record
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.files import files_in, read_lines, reading, stem_of
from ctaod_core.data.formats import FORMATS, Format, Request
from ctaod_core.data.layout import ImageFinder, Tree, files_of_split
from ctaod_core.data.renderings import fit_to_crops

_CLASSES = ("Car", "Van", "Truck", "Pedestrian", "Person_sitting", "Cyclist", "Tram", "Misc", "DontCare")
_SPELLINGS = {name.lower(): name for name in _CLASSES}
_COLUMNS = (15, 16)  # results add a score


@FORMATS.register("kitti")
class Kitti(Format):
    def locate(self, tree: Tree) -> list[Path]:
        return tree.folders(".txt", "/label_2/") or tree.folders(
            ".txt", starts=r"^[A-Za-z_]+([ \t]+-?[\d.]+){14}\s"
        )

    def read(self, request: Request) -> Dataset:
        path = request.annotations
        base = (path if path.is_dir() else path.parent).parent
        originals = ImageFinder([base / "image_2", base / "images"])
        finder = ImageFinder([request.images]) if request.images else originals
        roots = [base]
        for level in ("training", "object"):  # the lists may lie above either
            if roots[-1].name.lower() == level:
                roots.append(roots[-1].parent)
        lists = [root / folder for root in roots for folder in ("", "ImageSets", "splits")]
        rows = []
        for file in files_of_split(files_in(path, ".txt"), request.split, lists):
            objects = []
            for record, line in read_lines(file):
                with reading(file, record):
                    objects.append(_object(line.split()))
            rows.append(
                {"id": stem_of(file), "path": finder.path(f"{stem_of(file)}.png"), "objects": objects}
            )
        if request.images:
            fit_to_crops(rows, originals)
        return build_dataset(path, rows, _CLASSES, ignore_classes={"DontCare": None})


def _object(columns: list[str]) -> Record:
    if len(columns) not in _COLUMNS:
        raise ValueError(f"a KITTI label has 15 columns separated by spaces, not {len(columns)}")
    name = _SPELLINGS.get(columns[0].lower(), columns[0])
    box = [float(value) for value in columns[4:8]]
    return object_record(box, name, crowd=name == "DontCare", truncation=max(float(columns[1]), 0))
