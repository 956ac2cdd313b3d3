"""How long work reports progress: by calling a function with the number of items just finished."""

from collections.abc import Callable

Advance = Callable[[int], object]


def no_progress(items: int) -> None:
    pass
