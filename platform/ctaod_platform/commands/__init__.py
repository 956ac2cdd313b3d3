"""One file per command. Each returns its result as JSON values, as text, and as an exit status."""

from typing import Any, NamedTuple


class Outcome(NamedTuple):
    value: Any
    text: str
    status: int = 0
