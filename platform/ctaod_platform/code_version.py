"""Which code is running."""

import functools
from pathlib import Path

import ctaod_core
import ctaod_dashboards
import ctaod_platform
from ctaod_core.hashing import content_key, file_digest


def package_folders() -> list[Path]:
    return [Path(package.__path__[0]) for package in (ctaod_core, ctaod_platform, ctaod_dashboards)]


@functools.cache
def code_version() -> str:
    """A hash of the source that this process imports."""
    return content_key(
        [
            file_digest(file)
            for folder in package_folders()
            for file in sorted([*folder.rglob("*.py"), *folder.glob("assets/*")])
        ]
    )
