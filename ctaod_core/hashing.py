"""Content hashes, which name cached work and derive seeds."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def content_key(*parts: Any) -> str:
    """Sixteen hex digits that depend on nothing but the JSON values given."""
    text = json.dumps(parts, sort_keys=True, allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def derive_seed(*parts: Any) -> int:
    """A 31-bit seed that is the same in every process and on every machine."""
    return int(content_key(*parts), 16) % 2**31


def tensors_key(tensors: Mapping[str, Any]) -> str:
    """Of a state dict's values, whatever their device and layout."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        if tensors[name].is_floating_point():
            digest.update(tensors[name].detach().float().cpu().contiguous().numpy())
    return digest.hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
