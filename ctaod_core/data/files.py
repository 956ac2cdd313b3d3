"""The readers' only way to the disk: it enforces limits, and notes what a result depends on."""

import gc
import gzip
import io
import json
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any, NamedTuple

from ctaod_core.errors import InputError

MAX_ANNOTATION_BYTES = 4 * 2**30
MAX_YAML_DEPTH = 20
MAX_EXPANSION = 200  # annotations compress some ten- to thirtyfold
_ALWAYS_ALLOWED_BYTES = 2**26
_SYSTEM_FOLDERS = {"__MACOSX", "lost+found", "System Volume Information", "$RECYCLE.BIN"}
_MALFORMED = (
    *(OSError, EOFError, zlib.error, struct.error, SyntaxError, RecursionError),
    *(LookupError, TypeError, ValueError, AttributeError, ArithmeticError),
)

_touched: ContextVar[dict[str, str] | None] = ContextVar("touched", default=None)


def signature(path: str) -> str:
    """Changes when a file does, or when a folder gains or loses an entry."""
    try:
        status = os.stat(path)  # noqa: PTH116 - called for every image, where a Path costs thrice the call
    except (OSError, ValueError):
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@contextmanager
def recording_dependencies() -> Iterator[dict[str, str]]:
    """Yields a table that fills with the signature of each path that is looked at."""
    touched: dict[str, str] = {}
    token = _touched.set(touched)
    try:
        yield touched
    finally:
        _touched.reset(token)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Python's garbage collector would walk a large file's millions of fresh objects again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def depend_on(path: Path) -> Path:
    if (touched := _touched.get()) is not None and str(path) not in touched:
        touched[str(path)] = signature(str(path))
    return path


@contextmanager
def reading(path: Path, record: str = "") -> Iterator[None]:
    """Turns whatever a malformed file provokes into an error that names the file and the record."""
    try:
        yield
    except InputError:
        raise
    except _MALFORMED as error:
        raise malformed(path, record, error) from error


def malformed(path: Path, record: str, error: BaseException) -> InputError:
    cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
    return InputError(": ".join(part for part in (str(path), record, cause) if part))


def suffix_of(name: str) -> str:
    """In lower case, and not counting `.gz`."""
    return "." + name.lower().removesuffix(".gz").rpartition(".")[2]


def stem_of(path: Path) -> str:
    return (path.stem if path.suffix.lower() == ".gz" else path.name).rpartition(".")[0]


class Listing(NamedTuple):
    files: list[str]
    folders: list[str]


def listing(folder: Path) -> Listing:
    """Sorted, without hidden entries such as `.DS_Store` and `._*`; empty if there is no such folder."""
    found = Listing([], [])
    try:
        with os.scandir(depend_on(folder)) as entries:
            for entry in entries:
                if not entry.name.startswith(".") and entry.name not in _SYSTEM_FOLDERS:
                    (found.folders if entry.is_dir() else found.files).append(entry.name)
    except (FileNotFoundError, NotADirectoryError):
        pass
    return Listing(sorted(found.files), sorted(found.folders))


def file_named(folder: Path, name: str) -> Path | None:
    """The entry with this name, in any case, and perhaps gzipped."""
    spellings = (name.lower(), f"{name.lower()}.gz")
    return next((folder / own for kind in listing(folder) for own in kind if own.lower() in spellings), None)


def files_in(path: Path, suffix: str, depth: int = 0) -> list[Path]:
    """The files with this suffix in a folder and `depth` levels below it; of a file, itself."""
    if depend_on(path).is_file():
        return [path]
    files, folders = listing(path)
    own = [path / name for name in files if suffix_of(name) == suffix]
    return own + [file for name in folders if depth for file in files_in(path / name, suffix, depth - 1)]


def _open(path: Path) -> IO[bytes] | gzip.GzipFile:
    return gzip.open(depend_on(path)) if path.suffix.lower() == ".gz" else depend_on(path).open("rb")


def _expansion_limit(packed_bytes: int) -> int:
    return min(MAX_ANNOTATION_BYTES, max(_ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * packed_bytes))


def _require_within(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(
            f"{path}: over the limit for an annotation file: {MAX_ANNOTATION_BYTES // 2**30} GiB, and "
            f"unpacked at most {MAX_EXPANSION} times its packed size"
        )


def read_bytes(path: Path) -> bytes:
    with reading(path), _open(path) as file:
        size = path.stat().st_size
        _require_within(path, size, MAX_ANNOTATION_BYTES)
        if not isinstance(file, gzip.GzipFile):
            return file.read()
        unpacked = io.BytesIO()
        while chunk := file.read(2**24):
            unpacked.write(chunk)
            _require_within(path, unpacked.tell(), _expansion_limit(size))
        return unpacked.getvalue()


def opening(path: Path) -> str:
    """The start of a file, for recognising its format by ASCII words."""
    with reading(path), _open(path) as file:
        return file.read(2**14).replace(b"\0", b"").decode("ascii", "ignore").lstrip()


def read_json(path: Path) -> Any:
    try:
        with reading(path):
            return json.loads(read_bytes(path))
    except InputError as error:
        if isinstance(error.__cause__, json.JSONDecodeError):
            raise InputError(f"{path}: not valid JSON; is it cut short? {error.__cause__}") from error
        raise


def read_lines(path: Path) -> list[tuple[str, str]]:
    """The lines that are not blank, each after its name for error messages."""
    with reading(path):
        lines = read_bytes(path).decode("utf-8-sig").splitlines()
    return [(f"line {number}", line.strip()) for number, line in enumerate(lines, start=1) if line.strip()]


def read_yaml(path: Path) -> Any:
    with reading(path):
        text = read_bytes(path)
    return parse_yaml(text, str(path))


def parse_yaml(text: str | bytes, origin: str) -> Any:
    from ruamel.yaml import YAML, YAMLError

    loader = YAML(typ="safe", pure=True)
    loader.max_depth = MAX_YAML_DEPTH
    try:
        return loader.load(text)
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = (
            f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else " ".join(str(error).split())
        )
        raise InputError(f"{origin}: not valid YAML: {cause}") from error


def read_matlab(path: Path) -> dict[str, Any]:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    data = read_bytes(path)
    with reading(path):
        # SciPy inflates a compressed variable without any limit, so each one is measured first.
        position, room = 128, _expansion_limit(len(data))
        while position < len(data):
            kind, size = struct.unpack_from("<II" if data[126:128] == b"IM" else ">II", data, position)
            position += 8 + size
            if kind == 15:
                room -= len(zlib.decompressobj().decompress(data[position - size : position], room + 1))
                _require_within(path, 0, room)
        try:
            return dict(loadmat(io.BytesIO(data)))
        except (MatReadError, NotImplementedError, MemoryError) as error:
            raise ValueError(f"not a readable MATLAB 5 file: {error}") from error
