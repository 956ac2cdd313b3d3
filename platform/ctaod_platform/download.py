"""Fetching files over HTTP, resumably and checked, and unpacking archives without surprises."""

import http.client
import shutil
import urllib.error
import urllib.request
import zipfile
from collections.abc import Callable
from pathlib import Path

from ctaod_core.data.files import MAX_EXPANSION
from ctaod_core.errors import InputError
from ctaod_core.progress import Advance, no_progress
from ctaod_platform.filesystems import replacing

_ATTEMPTS = 4
_TIMEOUT_SECONDS = 60


def _partial(target: Path) -> Path:
    """Always the same name, so that a later run continues it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    return target.with_name(f".{target.name}.partial")


def fetch(
    url: str, target: Path, max_bytes: int, check: Callable[[Path], None], advance: Advance = no_progress
) -> None:
    """`target` appears only once `check` has raised no ValueError. A stopped download continues."""
    if target.exists():
        return
    partial, failures = _partial(target), 0
    partial.touch()
    advance(partial.stat().st_size)
    while True:
        had = partial.stat().st_size
        try:
            _continue(url, partial, max_bytes, advance)
            check(partial)
            break
        except ValueError as error:
            partial.unlink()
            raise InputError(f"{url}: what arrived is wrong and was removed: {error}") from error
        except (OSError, http.client.HTTPException) as error:
            failures = 0 if partial.stat().st_size > had else failures + 1
            if failures >= _ATTEMPTS or (isinstance(error, urllib.error.HTTPError) and error.code < 500):
                raise InputError(
                    f"{url}: cannot download ({error}); the same command continues from here"
                ) from error
    partial.replace(target)


def _continue(url: str, partial: Path, max_bytes: int, advance: Advance) -> None:
    had = partial.stat().st_size
    request = urllib.request.Request(url, headers={"Range": f"bytes={had}-"} if had else {})
    try:
        response = urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        if error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # nothing is left
        raise
    resumes = response.status == http.HTTPStatus.PARTIAL_CONTENT
    with response, partial.open("ab" if resumes else "wb") as file:
        advance(0 if resumes else -had)
        while chunk := response.read1(2**20):
            file.write(chunk)
            advance(len(chunk))
            if file.tell() > max_bytes:
                raise ValueError(f"it is larger than the expected {max_bytes:,} bytes")
        if response.length:
            raise ConnectionError("the connection closed early")


def unpack(archive: Path, folder: Path, wanted: Callable[[str], bool]) -> None:
    """Files that exist already are kept as they are."""
    with zipfile.ZipFile(archive) as opened:
        entries = [entry for entry in opened.infolist() if not entry.is_dir() and wanted(entry.filename)]
        if sum(entry.file_size for entry in entries) > MAX_EXPANSION * archive.stat().st_size:
            raise InputError(f"{archive}: it would unpack to over {MAX_EXPANSION} times its size")
        for entry in entries:
            if entry.filename.startswith("/") or ".." in Path(entry.filename).parts:
                raise InputError(f"{archive}: its entry {entry.filename} points outside the folder")
            if not (folder / entry.filename).exists():
                with (
                    opened.open(entry) as source,
                    replacing(folder / entry.filename) as partial,
                    partial.open("wb") as file,
                ):
                    shutil.copyfileobj(source, file)
