"""What the readers share: finding files, loading them, and saying which record is wrong."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

from ctaod_core.errors import InputError

MAX_ANNOTATION_BYTES = 4 * 2**30
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm"}


@contextmanager
def reading(path: Path, record: str = "") -> Iterator[None]:
    """Turns whatever a malformed file provokes into an error that names the file and the record."""
    try:
        yield
    except InputError:
        raise
    except (
        OSError,
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        SyntaxError,
        RecursionError,
    ) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(": ".join(part for part in (str(path), record, cause) if part)) from error


def read_bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_ANNOTATION_BYTES:
        raise InputError(
            f"{path}: over the limit of {MAX_ANNOTATION_BYTES // 2**30} GiB for an annotation file"
        )
    return path.read_bytes()


def read_json(path: Path) -> Any:
    return json.loads(read_bytes(path))


def files_in(folder: Path, suffix: str) -> list[Path]:
    """Sorted, whatever the suffix's case, and without hidden files such as macOS's `._*`."""
    entries = folder.iterdir() if folder.is_dir() else []
    return sorted(path for path in entries if path.suffix.lower() == suffix and not path.name.startswith("."))


def json_files(path: Path, folders: Sequence[str], opener: bytes) -> list[Path]:
    """JSON files that start with `opener`: `path` itself, or those in the first of `folders` with any."""

    def opens_so(file: Path) -> bool:
        with file.open("rb") as stream:
            return next((bytes([byte]) for byte in stream.read(4096) if byte in b"[{"), None) == opener

    if path.is_file():
        return [path] if path.suffix.lower() == ".json" and opens_so(path) else []
    for pattern in folders:
        matched = [path] if pattern == "." else sorted(path.glob(pattern))
        if found := [file for folder in matched for file in files_in(folder, ".json") if opens_so(file)]:
            return found
    return []


def relative_name(name: str) -> str:
    """An annotation's image name with forward slashes. It may not lead out of the image folder."""
    path = PureWindowsPath(name)
    if path.anchor or ".." in path.parts:
        raise ValueError(f"the image name '{name}' points outside the image folder")
    return path.as_posix()


def folder_holding(names: Sequence[str], candidates: Sequence[Path]) -> Path:
    """The first candidate with any of the first few images; else the first, for the error to name."""
    holding = (folder for folder in candidates if any((folder / name).is_file() for name in names[:20]))
    return next(holding, candidates[0])


def images_by_stem(folders: Iterable[Path]) -> dict[str, Path]:
    entries = (path for folder in folders if folder.is_dir() for path in sorted(folder.iterdir()))
    return {path.stem: path for path in entries if path.suffix.lower() in IMAGE_SUFFIXES}
