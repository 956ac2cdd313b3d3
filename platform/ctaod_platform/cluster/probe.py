"""What a worker sees. A module of its own, so that asking costs no import of PyTorch."""

from ctaod_platform.code_version import code_version
from ctaod_platform.store import Store


def view_from_node(store: Store, marker: str) -> tuple[bool, str]:
    return store.exists(marker), code_version()
