"""Folders and object stores through `pyarrow.fs`, with patience for outages."""

import errno
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs
import pyarrow.fs

from ctaod_core.errors import InputError
from ctaod_platform.console import note, without_credentials
from ctaod_platform.failures import Unavailable

PATIENCE_SECONDS = 600
_LONGEST_PAUSE_SECONDS = 8
_PASSING = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE)
# S3's errors have no number, and all but these can pass.
_PASSING_IN_S3 = re.compile(
    "AWS Error (?!ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|NO_SUCH_BUCKET)"
)


def data_directory() -> Path:
    return platformdirs.user_data_path("ctaod", appauthor=False)


def cache_directory() -> Path:
    """This node's copies of what lies in object stores."""
    return platformdirs.user_cache_path("ctaod", appauthor=False)


def is_uri(location: str) -> bool:
    return "://" in location


def refuse_credentials(location: str) -> None:
    """Locations are logged, and stored with a study's config."""
    if without_credentials(location) != location:
        raise InputError(
            f"{without_credentials(location)}: leave the credentials out of this address; "
            "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY on every node"
        )


def open_filesystem(location: str) -> tuple[pyarrow.fs.FileSystem, str]:
    uri = location if is_uri(location) else Path(location).expanduser().absolute().as_uri()
    filesystem, path = pyarrow.fs.FileSystem.from_uri(uri)
    return filesystem, path.rstrip("/")


def patiently[Result](place: str, action: Callable[[], Result]) -> Result:
    """Repeats the action while `place` is unreachable or full."""
    deadline, pause = time.monotonic() + PATIENCE_SECONDS, 0.0
    while True:
        try:
            return action()
        except OSError as error:
            if isinstance(error, FileNotFoundError):
                raise
            if not (error.errno in _PASSING or _PASSING_IN_S3.search(str(error))):
                raise InputError(f"{place}: {error}") from None
            if time.monotonic() > deadline:
                raise Unavailable(f"{place}: {error}") from None
            if not pause:
                note(f"{place}: {error}; trying again for up to {PATIENCE_SECONDS // 60} minutes")
        time.sleep(pause := min(2 * pause or 0.25, _LONGEST_PAUSE_SECONDS))


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A file to write, which then takes the target's place whole."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
