"""Opening a dataset by its root or its annotation file, in any known format."""

import os
import re
from pathlib import Path

from ctaod_core.data.annotation_files import reading
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.formats import FORMATS
from ctaod_core.errors import InputError

_SPLIT_WORD = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])")


def read_dataset(
    path: str | Path, *, split: str = "val", format: str | None = None, images: str | Path | None = None
) -> Dataset:
    """`split` chooses among the annotation files under a root, by a part of their path."""
    root = Path(os.path.abspath(path))  # noqa: PTH100 - links stay unresolved: images lie beside the link
    if not root.exists():
        raise InputError(f"{root}: no such dataset; give its root folder or its annotation file")
    names = [format] if format else FORMATS.names()
    with reading(root):
        for name in names:
            reader = FORMATS[name]()
            if found := reader.locate(root):
                annotations = _choose(root, found, split)
                with reading(annotations):
                    return reader.read(annotations, Path(images).absolute() if images else None)
    if root.is_dir() and not any(root.iterdir()):
        raise InputError(f"{root}: the dataset is empty: the folder holds no files")
    raise InputError(f"{root}: found no annotations in any of these formats: {', '.join(names)}")


def _choose(root: Path, found: list[Path], split: str) -> Path:
    names = {path: path.relative_to(root).as_posix().lower() for path in found}
    matching = [path for path, name in names.items() if split.lower() in name]
    if len(matching) == 1:
        return matching[0]
    # A lone file of another split is not taken: a source must not silently be the target.
    if len(found) == 1 and not (found[0].is_file() and _SPLIT_WORD.search(names[found[0]])):
        return found[0]
    raise InputError(
        f"{root}: {'several' if matching else 'none'} of its annotations match the split '{split}'; "
        f"give one of these as the path: {', '.join(str(path) for path in matching or found)}"
    )
