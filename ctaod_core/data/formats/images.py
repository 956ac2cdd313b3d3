"""A folder of images without labels, as a stream in the order of their names."""

from pathlib import Path

from ctaod_core.data.building import build_dataset
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.formats import FORMATS, Format, Request
from ctaod_core.data.layout import IMAGE_SUFFIXES, Tree, image_names


@FORMATS.register("images")
class ImageFolder(Format):
    rank = 5

    def locate(self, tree: Tree) -> list[Path]:
        # Only the folder itself: deeper images may belong to a dataset whose labels were not recognised.
        return [tree.root] if any(tree.root in tree.folders(suffix) for suffix in IMAGE_SUFFIXES) else []

    def read(self, request: Request) -> Dataset:
        path = request.annotations
        files = [path] if path.is_file() else [path / name for name in image_names(path)]
        return build_dataset(path, ({"id": file.name, "path": str(file)} for file in files), labelled=False)
