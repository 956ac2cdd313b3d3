"""What a node sees. A module of its own, so that asking costs no import of PyTorch."""

from collections.abc import Sequence
from pathlib import Path

from ctaod_core.errors import InputError
from ctaod_platform.code_version import code_version
from ctaod_platform.store import Store


def require_sight(store: Store, marker: str, version: str, paths: Sequence[str]) -> None:
    """Of the driver's store, code and files."""
    if not store.exists(marker):
        raise InputError(f"it does not share the store {store.uri()}; use a shared volume or s3://")
    if code_version() != version:
        raise InputError("it imports other ctaod code than the driver; check its PYTHONPATH")
    if missing := [path for path in paths if not Path(path).exists()]:
        raise InputError(f"it lacks {', '.join(missing)}; use a shared volume or s3://")
