"""ACDC: COCO files under `gt_detection`, whose image names start with the condition."""

from pathlib import Path

from ctaod_core.data.building import Record
from ctaod_core.data.formats import FORMATS
from ctaod_core.data.formats.coco import Coco
from ctaod_core.data.layout import ImageFinder, Tree, relative_name


@FORMATS.register("acdc")
class Acdc(Coco):
    rank = 0

    def locate(self, tree: Tree) -> list[Path]:
        # The files per condition repeat the overall ones, and the normal-weather ones are another dataset.
        patterns = (
            r"instancesonly_(train|val)_gt_detection",
            r"instancesonly_\w+_gt_detection",
            r"_gt_ref_detection",
        )
        return next(filter(None, (tree.files(".json", pattern) for pattern in patterns)), [])

    def image_folders(self, annotations: Path) -> list[Path]:
        return [folder / "rgb_anon" for folder in annotations.parents[1:3]]

    def image_row(self, name: str, finder: ImageFinder) -> Record:
        return {"path": finder.path(name), "attributes": {"condition": relative_name(name).partition("/")[0]}}
