"""Finding annotations, images and split lists in a dataset's folders."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path, PureWindowsPath

from ctaod_core.data.files import depend_on, files_in, listing, opening, read_lines, stem_of, suffix_of
from ctaod_core.errors import InputError

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm"}
SPLITS = {"train", "val", "test"}
MAX_DEPTH = 5
MAX_FOLDERS = 50_000
_SPLIT_SPELLINGS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
_FILES_SAMPLED = 50
_PLAIN_NAME = re.compile(r"[^./\\:][^/\\:]*")


def _spelt(word: str) -> str:
    return _SPLIT_SPELLINGS.get(word.lower(), word.lower())


def words(name: str) -> set[str]:
    """`instances_val2017.json` has the words instances, val, 2017 and json."""
    return set(map(_spelt, re.findall(r"[^\W\d_]+|\d+", name)))


class Tree:
    """The files at or under a path, listed once for all formats to look through."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._names: dict[str, dict[Path, list[str]]] = defaultdict(lambda: defaultdict(list))
        level, seen = [root], 0
        if depend_on(root).is_file():
            self._names[suffix_of(root.name)][root.parent].append(root.name)
            level = []
        for _ in range(MAX_DEPTH + 1):
            if (seen := seen + len(level)) > MAX_FOLDERS:
                raise InputError(f"{root}: over {MAX_FOLDERS:,} folders; give the annotation file or folder")
            below = []
            for folder in level:
                files, folders = listing(folder)
                for name in files:
                    self._names[suffix_of(name)][folder].append(name)
                below += [folder / name for name in folders]
            level = below

    def __bool__(self) -> bool:
        return any(self._names.values())

    def files(self, suffix: str, pattern: str = "", starts: str = "") -> list[Path]:
        """Those whose whole path has `pattern`, and whose first 16 kB have `starts`."""
        wanted = re.compile(pattern, re.IGNORECASE)
        named = (
            folder / name
            for folder, names in self._names[suffix].items()
            if not (starts and len(names) > 4 * _FILES_SAMPLED)  # one file per image: not a dataset each
            for name in names
            if wanted.search(f"{folder.as_posix()}/{name}")
        )
        return [file for file in named if not starts or re.search(starts, opening(file))]

    def folders(self, suffix: str, pattern: str = "", starts: str = "") -> list[Path]:
        """For formats with a file per image: the folders where one of the first few files is as in `files`.

        If the root is such a file, that file.
        """
        wanted = re.compile(pattern, re.IGNORECASE)

        def holds_one(folder: Path, names: list[str]) -> bool:
            named = (
                [name for name in names if wanted.search(f"{folder.as_posix()}/{name}")] if pattern else names
            )
            if not starts:
                return bool(named)
            texts = filter(None, (opening(folder / name) for name in named))  # an empty file tells nothing
            return any(re.search(starts, text) for text in islice(texts, _FILES_SAMPLED))

        found = [folder for folder, names in self._names[suffix].items() if holds_one(folder, names)]
        return [self.root] if found and self.root.is_file() else found

    def above(self, paths: Iterable[Path], is_split: Callable[[Path], bool]) -> list[Path]:
        """Each path's nearest ancestor that holds a whole split, such as `val` above its cities."""

        def nearest(path: Path) -> Path:
            inside = [folder for folder in (path, *path.parents) if folder.is_relative_to(self.root)]
            return next((folder for folder in inside if is_split(folder)), self.root)

        return list(dict.fromkeys(map(nearest, paths)))


def is_split_folder(folder: Path) -> bool:
    return bool(words(folder.name) & SPLITS)


def swapped(path: Path, old: str, new: str) -> list[Path]:
    """`path` with its last part called `old` renamed, if it has one."""
    parts = list(path.parts)
    positions = [index for index, part in enumerate(parts) if part.lower() == old.lower()]
    return [Path(*parts[:index], new, *parts[index + 1 :]) for index in positions[-1:]]


def _folded(name: str) -> str:
    return (name if name.isascii() else unicodedata.normalize("NFC", name)).casefold()


def _without_image_suffix(name: str) -> str:
    return name.rpartition(".")[0] if suffix_of(name) in IMAGE_SUFFIXES else name


def relative_name(name: str) -> str:
    """An annotation's image name with forward slashes. It never leads out of the image folder.

    Of an absolute name, which is from the annotator's machine, only the file name is kept.
    """
    if _PLAIN_NAME.fullmatch(name):
        return name
    path = PureWindowsPath(name)
    if ".." in path.parts or not path.name:
        raise ValueError(f"the image name '{name}' points outside the image folder")
    return path.name if path.anchor else path.as_posix()


class ImageFinder:
    """Looks in each folder in turn for a name; then for that name in other case or with another suffix."""

    def __init__(self, folders: Sequence[Path], override: Path | None = None) -> None:
        self._folders = [str(folder) for folder in ([override] if override else folders)]
        self._listings: dict[str, dict[str, list[str]]] = {}
        self._likeliest = next(
            (folder for folder in self._folders if depend_on(Path(folder)).is_dir()), self._folders[0]
        )

    def find(self, name: str) -> str | None:
        subfolder, slash, file = relative_name(name).rpartition("/")
        stem = _folded(_without_image_suffix(file))
        for base in self._folders:
            folder = base + slash + subfolder
            matches = self._by_stem(folder).get(stem, [])
            if file in matches or len(matches) == 1:
                return f"{folder}/{file if file in matches else matches[0]}"
            if matches:
                raise InputError(f"{folder}: both {matches[0]} and {matches[1]} could be the image '{name}'")
        return None

    def path(self, name: str) -> str:
        """Where the image is, or else where it should be."""
        expected = relative_name(name) + ("" if suffix_of(name) in IMAGE_SUFFIXES else ".jpg")
        return self.find(name) or f"{self._likeliest}/{expected}"

    def _by_stem(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._listings:
            stems = self._listings[folder] = {}
            for name in image_names(Path(folder)):
                stems.setdefault(_folded(name.rpartition(".")[0]), []).append(name)
        return self._listings[folder]


def image_names(folder: Path) -> list[str]:
    return [name for name in listing(folder).files if suffix_of(name) in IMAGE_SUFFIXES]


def files_of_split(
    files: list[Path], split: str | None, list_folders: Iterable[Path], stem: Callable[[Path], str] = stem_of
) -> list[Path]:
    """The annotation files that a list such as `val.txt` names; all of them where there are no lists."""
    if split is None:
        return files
    lists = {_spelt(stem_of(file)): file for folder in list_folders for file in files_in(folder, ".txt")}
    if not (chosen := lists.get(_spelt(split), lists.get("test") if _spelt(split) == "val" else None)):
        if others := sorted(lists.keys() & SPLITS):
            raise InputError(
                f"{lists[others[0]].parent}: no {split}.txt; set `split` to one of: {', '.join(others)}"
            )
        return files
    by_stem = {stem(file): file for file in files}
    selected = {}
    for record, line in read_lines(chosen):
        name = _without_image_suffix(PureWindowsPath(line).name)
        if name not in by_stem:
            raise InputError(f"{chosen}: {record}: '{name}' has no annotation file")
        selected[name] = by_stem[name]
    return list(selected.values())
