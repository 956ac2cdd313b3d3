"""Name-to-class tables that fill themselves from a package, so that a new component is one new file.

Other distributions add theirs through the entry points `ctaod.methods`, `ctaod.formats` and so on.
"""

import importlib
import pkgutil
from collections.abc import Callable
from importlib.metadata import entry_points

from ctaod_core.errors import InputError, unknown_name


class Registry[Entry]:
    def __init__(self, kind: str, package: str) -> None:
        self._kind = kind
        self._package = package
        self._entries: dict[str, Entry] = {}
        self._has_looked_outside = False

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
        if not self._has_looked_outside:
            self._import_plugins()
        return sorted(self._entries)

    def _import_plugins(self) -> None:
        for plugin in entry_points(group=f"ctaod.{self._kind}s"):
            try:
                plugin.load()
            except Exception as error:  # whatever another author's module raises
                raise InputError(
                    f"the {self._kind} plugin {plugin.value} cannot be loaded: {error}; mend or uninstall it"
                ) from error
        self._has_looked_outside = True

    def __getitem__(self, name: str) -> Entry:
        if name not in self._entries and name not in self.names():
            raise unknown_name(self._kind, name, self._entries)
        return self._entries[name]
