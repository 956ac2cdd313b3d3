"""SHIFT: Scalabel's `det_2d.json` beside its images, which are a folder, a zip or an HDF5 file."""

from pathlib import Path

from ctaod_core.data.building import build_dataset
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.files import depend_on, file_named
from ctaod_core.data.formats import FORMATS, Format, Request
from ctaod_core.data.layout import ImageFinder, Tree
from ctaod_core.data.scalabel import read_frames

_CLASSES = ("pedestrian", "car", "truck", "bus", "motorcycle", "bicycle")
_IMAGES = ("img.zip", "img.hdf5", "img_decompressed.zip", "img_decompressed.hdf5", "img", "images")


@FORMATS.register("shift")
class Shift(Format):
    def locate(self, tree: Tree) -> list[Path]:
        return tree.files(".json", r"/front/det_2d\.json") or tree.files(".json", r"/det_2d\.json")

    def read(self, request: Request) -> Dataset:
        path = request.annotations
        rows, config = read_frames(path)
        present = filter(None, (file_named(path.parent, name) for name in _IMAGES))
        images = request.images or next(present, path.parent / _IMAGES[0])
        finder = ImageFinder([images]) if depend_on(images).is_dir() else None
        size = {side: int(value) for side, value in (config.get("imageSize") or {}).items()}
        for row in rows:
            row.update(
                {"path": finder.path(row["id"])} if finder else {"path": str(images), "member": row["id"]},
                **size,
            )
        return build_dataset(path, rows, _CLASSES)
