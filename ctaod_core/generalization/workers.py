"""Seeing the whole batch under DDP, where each worker holds a consecutive share of it."""

import torch
from torch import Tensor, distributed


def rank_and_workers() -> tuple[int, int]:
    return (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)


def whole_batch(share: Tensor) -> Tensor:
    """Every worker's rows, in order and without gradient."""
    if (workers := rank_and_workers()[1]) == 1:
        return share.detach()
    shares = [torch.empty_like(share, memory_format=torch.contiguous_format) for _ in range(workers)]
    distributed.all_gather(shares, share.detach().contiguous())
    return torch.cat(shares)


def own_rows(share: int) -> slice:
    """Where this worker's `share` images lie in the whole batch."""
    start = rank_and_workers()[0] * share
    return slice(start, start + share)
