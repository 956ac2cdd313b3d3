"""Reading a YAML config, and applying `--set key=value` to it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ctaod_core.data.files import MAX_YAML_DEPTH, parse_yaml
from ctaod_core.errors import InputError

MAX_CONFIG_BYTES = 2**20
MAX_CONFIG_VALUES = 100_000


def read_config(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise InputError(f"{path}: over the limit of 1 MiB for a config")
        values = _parse(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"{path}: cannot read this config: {error.strerror}") from error
    if not isinstance(values, dict):
        raise InputError(f"{path}: a config is a YAML mapping of settings, and this file holds none")
    return values


def apply_overrides(values: dict[str, Any], assignments: Iterable[str]) -> dict[str, Any]:
    """A key is a dotted path, with numbers for list positions; a value is YAML. Changes `values`."""
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not (key and equals):
            raise InputError(f"--set {assignment}: write it as key=value")
        *parents, last = key.strip().split(".")
        node: Any = values
        for name in parents:
            slot = _slot(node, name, assignment)
            if isinstance(node, dict) and node.get(slot) is None:
                node[slot] = {}
            node = node[slot]
        node[_slot(node, last, assignment)] = _parse(text, f"--set {assignment}")
    return values


def _slot(node: Any, name: str, assignment: str) -> Any:
    if isinstance(node, dict):
        return name
    if not isinstance(node, list):
        raise InputError(f"--set {assignment}: '{name}' cannot be set inside the plain value {node!r}")
    if not (name.isdecimal() and int(name) < len(node)):
        raise InputError(
            f"--set {assignment}: '{name}' is no position in a list of {len(node)}; count from 0"
        )
    return int(name)


def _parse(text: str | bytes, origin: str) -> Any:
    budget = MAX_CONFIG_VALUES

    # Aliases share one object: copying keeps `--set` from changing both, and bounds their expansion.
    def expand(node: Any, depth: int) -> Any:
        nonlocal budget
        budget -= 1
        if budget < 0 or depth > MAX_YAML_DEPTH:
            raise InputError(
                f"{origin}: over the limit of {MAX_CONFIG_VALUES:,} values or {MAX_YAML_DEPTH} levels"
            )
        if isinstance(node, dict):
            return {key: expand(value, depth + 1) for key, value in node.items()}
        return [expand(value, depth + 1) for value in node] if isinstance(node, list) else node

    return expand(parse_yaml(text, origin), 0)
