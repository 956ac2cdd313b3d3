"""Opening a dataset by its root or its annotation file, in any known format."""

import os
from dataclasses import replace
from pathlib import Path

from ctaod_core.data.dataset import Dataset
from ctaod_core.data.files import collector_paused, reading, suffix_of
from ctaod_core.data.formats import FORMATS, Request
from ctaod_core.data.layout import SPLITS, Tree, words
from ctaod_core.errors import InputError


def read_dataset(
    path: str | Path, *, split: str = "val", format: str | None = None, images: str | Path | None = None
) -> Dataset:
    """`split` chooses among the annotations under a root, by words of their path or by a split list."""
    root = _absolute(path)
    format, found = _recognise(root, format)
    return _read(format, _choose(root, found, split), images, split)


def read_all(
    path: str | Path, *, format: str | None = None, images: str | Path | None = None
) -> list[Dataset]:
    """Everything under `path`: a dataset for each annotation file or folder."""
    format, found = _recognise(_absolute(path), format)
    return [_read(format, annotations, images, None) for annotations in found]


def _absolute(path: str | Path) -> Path:
    # Links stay unresolved, since the images lie beside the link.
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100


def _recognise(root: Path, format: str | None) -> tuple[str, list[Path]]:
    if not root.exists():
        raise InputError(f"{root}: no such dataset; give its root folder or its annotation file")
    names = [format.lower()] if format else sorted(FORMATS.names(), key=lambda name: FORMATS[name].rank)
    readers = {name: FORMATS[name]() for name in names}
    with reading(root):
        if not (tree := Tree(root)):
            raise InputError(f"{root}: the dataset is empty: the folder holds no files")
        for name, reader in readers.items():
            if found := reader.locate(tree):
                return name, found
    if format:
        return names[0], [root]
    if root.is_file() and not root.stat().st_size:
        raise InputError(f"{root}: the file is empty")
    if root.is_file() and suffix_of(root.name) == ".json":
        return "coco", [root]  # whose reader will say what is wrong with it
    raise InputError(f"{root}: found nothing in a known format; name one of: {', '.join(sorted(names))}")


def _choose(root: Path, found: list[Path], split: str) -> Path:
    named = {path: words(path.relative_to(root).as_posix()) for path in found}
    # `discrete val` holds under shift/discrete; but the root cannot answer for a word that tells paths apart.
    wanted = words(split) - words(root.as_posix()).difference(SPLITS, *named.values())
    matching = [path for path, own in named.items() if wanted <= own]
    if len(matching) == 1:
        return matching[0]
    # A lone file of another split is not taken: a source must not silently be the target.
    # KITTI's `training` is no split in that sense: it is all that has labels.
    if len(found) == 1 and (not named[found[0]] & SPLITS or found[0].name == "label_2"):
        return found[0]
    raise InputError(
        f"{root}: {'several' if matching else 'none'} of its annotations match the split '{split}'; "
        f"give one of these as the path: {', '.join(str(path) for path in (matching or found)[:12])}"
    )


def _read(format: str, annotations: Path, images: str | Path | None, split: str | None) -> Dataset:
    with reading(annotations), collector_paused():
        dataset = FORMATS[format]().read(Request(annotations, _absolute(images) if images else None, split))
    return replace(dataset, format=format)
