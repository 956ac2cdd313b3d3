"""Keeping two jobs that share a store from building the same long stage at once."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from ctaod_platform.store import Store

RENEW_SECONDS = 1.0
_MISSED_RENEWALS = 15


def _holder(store: Store, name: str) -> bytes:
    try:
        return store.read(f"{name}/lease")
    except FileNotFoundError:
        return b""


def is_leased(store: Store, name: str) -> bool:
    return bool(_holder(store, name))


@contextmanager
def lease(store: Store, name: str) -> Iterator[None]:
    """Waits while another job renews the lease. A dead job's stops changing, so no clocks need agree."""
    own, released = uuid.uuid4().hex.encode(), threading.Event()
    while (seen := _holder(store, name)) != own:
        missed = 0
        while seen and missed < _MISSED_RENEWALS:
            time.sleep(RENEW_SECONDS)
            earlier, seen = seen, _holder(store, name)
            missed = missed + 1 if seen == earlier else 0
        store.write(f"{name}/lease", own)
        time.sleep(RENEW_SECONDS / 2)  # of two that found it free, the later writer keeps it

    def renew() -> None:
        while not released.wait(RENEW_SECONDS):
            store.write(f"{name}/lease", uuid.uuid4().hex.encode())

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        store.delete_folder(name)
