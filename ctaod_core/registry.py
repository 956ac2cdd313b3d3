"""Name-to-class tables that fill themselves from a package, so that a new component is one new file."""

import importlib
import pkgutil
from collections.abc import Callable

from ctaod_core.errors import unknown_name


class Registry[Entry]:
    def __init__(self, kind: str, package: str) -> None:
        self._kind = kind
        self._package = package
        self._entries: dict[str, Entry] = {}

    def register(self, name: str) -> Callable[[Entry], Entry]:
        def add(entry: Entry) -> Entry:
            if name in self._entries:
                raise ValueError(f"two of {self._kind} '{name}' are registered")
            self._entries[name] = entry
            return entry

        return add

    def names(self) -> list[str]:
        for module in pkgutil.iter_modules(importlib.import_module(self._package).__path__):
            importlib.import_module(f"{self._package}.{module.name}")
        return sorted(self._entries)

    def __getitem__(self, name: str) -> Entry:
        if name not in self._entries and name not in self.names():
            raise unknown_name(self._kind, name, self._entries)
        return self._entries[name]
