"""What a node sees. A module of its own, so that asking costs no import of PyTorch."""

from collections.abc import Sequence
from pathlib import Path

from ctaod_core.errors import InputError
from ctaod_platform.code_version import code_version
from ctaod_platform.store import Store


def require_store(store: Store, marker: str) -> None:
    if not store.exists(marker):
        raise InputError(f"it does not share the store {store.uri()}; use a shared volume or s3://")


def require_code(version: str) -> None:
    if code_version() != version:
        raise InputError("it imports other ctaod code than the driver; check its PYTHONPATH")


def require_sight(store: Store, marker: str, version: str, paths: Sequence[str]) -> None:
    """Of the driver's store, code and files."""
    require_store(store, marker)
    require_code(version)
    if missing := [path for path in paths if not Path(path).exists()]:
        raise InputError(f"it lacks {', '.join(missing)}; use a shared volume or s3://")
