"""Random tensors from an integer hash of each image's seed, rather than from a generator's state.

So a draw depends on neither the batch nor the worker, repeats after a resume, and compiles.
"""

import zlib

import torch
from torch import Tensor

_LOW_BITS = 2**32 - 1


def salt(purpose: str) -> int:
    """Added to the seeds, so that two uses of one seed draw different numbers."""
    return zlib.crc32(purpose.encode())


def uniform(seeds: Tensor, count: int) -> Tensor:
    """(B, count) in [0, 1)."""
    state = (seeds[:, None] + torch.arange(count, device=seeds.device) * 0x61C88647) & _LOW_BITS
    for _ in range(2):
        state = ((state ^ (state >> 16)) * 0x45D9F3B) & _LOW_BITS
    return ((state ^ (state >> 16)) >> 8).float() / 2**24


def normal(seeds: Tensor, count: int) -> Tensor:
    """(B, count), standard."""
    return 2**0.5 * (2 * uniform(seeds, count) - 1 + 2**-24).erfinv()
