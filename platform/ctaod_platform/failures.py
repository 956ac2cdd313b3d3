"""What can go wrong besides bad input, and how often work is tried again."""

from collections import Counter

from ctaod_core.errors import InputError

MOST_DEATHS = 4  # in a row without progress
LESS_MEMORY = "lower the batch size or the short side, or give each trial a whole GPU or a larger node"
KEEPS_DYING = f"its process keeps dying, perhaps out of memory; {LESS_MEMORY}"


class Lost(FileNotFoundError):
    """A stored file is missing or was damaged. The stage that makes it can build it again."""


class Unavailable(RuntimeError):
    """A store or a cluster has not served in time. The same command may succeed later."""


def is_out_of_memory(error: BaseException) -> bool:
    # PyTorch has a type for a GPU's memory only, and the CUDA libraries use none.
    signs = ("out of memory", "DefaultCPUAllocator", "_ALLOC_FAILED")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def cause_of(error: BaseException) -> str:
    if isinstance(error, InputError | Lost | Unavailable):
        return str(error)
    if is_out_of_memory(error):
        return f"out of memory; {LESS_MEMORY}"
    return f"{type(error).__name__}: {error}"


class Deaths:
    """Tells preemption, after which work gets further, from a fault that kills it at the same place."""

    def __init__(self) -> None:
        self._in_a_row, self._furthest = Counter[str](), Counter[str]()

    def is_final(self, work: str, reached: int) -> bool:
        """Counts one."""
        self._in_a_row[work] = 1 if reached > self._furthest[work] else self._in_a_row[work] + 1
        self._furthest[work] = max(self._furthest[work], reached)
        return self._in_a_row[work] >= MOST_DEATHS
