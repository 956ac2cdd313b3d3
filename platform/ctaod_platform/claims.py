"""How jobs that share a store keep out of each other's work.

Each keeps rewriting a file with what it has claimed. A dead job's stops changing, so no clocks need agree.
"""

import logging
import threading
import uuid
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple, Self

from ctaod_platform.store import Store, if_stored

BEAT_SECONDS = 2.0
_MISSED_BEATS = 8
_FOLDER = "jobs"

log = logging.getLogger(__name__)


class _Other(NamedTuple):
    writes: int
    keys: frozenset[str]
    changed_at: int  # in our own beats, which also stop while the store is away or full
    has_changed: bool


class Claims(AbstractContextManager["Claims"]):
    def __init__(self, store: Store) -> None:
        self._store, self.file = store, f"{_FOLDER}/{uuid.uuid4().hex}.json"
        self._own: set[str] = set()
        self._others: dict[str, _Other] = {}
        self._writes = self._beats = 0
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._heart = threading.Thread(target=self._keep_beating, daemon=True)
        self.has_met_others = False

    def __enter__(self) -> Self:
        self._exchange()
        self._heart.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()
        self._heart.join(BEAT_SECONDS)  # a store that is away must not delay the end

    def take(self, keys: Iterable[str]) -> bool:
        """All or none. Writing comes before looking, so of two jobs at least one sees the other."""
        with self._lock:
            if (new := set(keys) - self._own) & self._taken():
                return False
            self._own |= new
            self._exchange()
            if is_contested := bool(new & self._taken()):
                self._own -= new
                self._exchange()
            return not is_contested

    def release(self, keys: Iterable[str]) -> None:
        """Others learn it with the next beat."""
        with self._lock:
            self._own.difference_update(keys)

    def announce(self, key: str) -> None:
        """A claim that others may hold too."""
        with self._lock:
            self._own.add(key)

    def is_held_by_a_live_job(self, key: str) -> bool:
        """Waits until that is known."""
        while holders := [other for other in self._others.values() if key in other.keys]:
            if any(other.has_changed for other in holders):
                return True
            self._stopped.wait(BEAT_SECONDS)
        return False

    def _taken(self) -> set[str]:
        return set().union(*(other.keys for other in self._others.values()))

    def _keep_beating(self) -> None:
        while not self._stopped.wait(BEAT_SECONDS):
            try:
                with self._lock:
                    self._exchange()
                    self._beats += 1
            except Exception as error:  # The job meets the same fault itself, and reports it.
                log.debug("No heartbeat: %s", error)
        self._store.delete(self.file)

    def _exchange(self) -> None:
        self._writes += 1
        self._store.write_json(self.file, {"writes": self._writes, "keys": sorted(self._own)})
        others = {}
        for name in (f"{_FOLDER}/{each}" for each in self._store.names_in(_FOLDER)):
            if name == self.file or not (theirs := if_stored(self._store.read_json, name)):
                continue
            self.has_met_others = True
            earlier = self._others.get(name)
            if not earlier or earlier.writes != theirs["writes"]:
                others[name] = _Other(theirs["writes"], frozenset(theirs["keys"]), self._beats, bool(earlier))
            elif self._beats - earlier.changed_at < _MISSED_BEATS:
                others[name] = earlier
            else:
                self._store.delete(name)
        self._others = others
