"""Greedy NMS for a GPU: one program holds one row of boxes in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def suppress(
    boxes: tl.tensor,
    groups: tl.tensor,
    sets: tl.tensor,
    flags: tl.tensor,
    threshold: tl.tensor,
    count: tl.constexpr,
    block: tl.constexpr,
) -> None:
    start = tl.program_id(0) * count
    slots = tl.arange(0, block)
    inside = slots < count
    own = boxes + (start + slots) * 4
    left = tl.load(own, mask=inside, other=0.0)
    top = tl.load(own + 1, mask=inside, other=0.0)
    right = tl.load(own + 2, mask=inside, other=0.0)
    bottom = tl.load(own + 3, mask=inside, other=0.0)
    group = tl.load(groups + start + slots, mask=inside, other=0)
    member = tl.load(sets + start + slots, mask=inside, other=0)
    alive = tl.load(flags + start + slots, mask=inside, other=0) != 0
    area = (right - left) * (bottom - top)

    best = tl.min(tl.where(alive, slots, block), axis=0)
    while best < block:
        winner = boxes + (start + best) * 4
        x1, y1, x2, y2 = tl.load(winner), tl.load(winner + 1), tl.load(winner + 2), tl.load(winner + 3)
        width = tl.maximum(tl.minimum(right, x2) - tl.maximum(left, x1), 0.0)
        height = tl.maximum(tl.minimum(bottom, y2) - tl.maximum(top, y1), 0.0)
        shared = width * height
        overlaps = shared > threshold * (area + (x2 - x1) * (y2 - y1) - shared)
        later = slots > best
        rivals = (group == tl.load(groups + start + best)) & (member != tl.load(sets + start + best))
        alive = alive & ~(later & overlaps & rivals)
        best = tl.min(tl.where(alive & later, slots, block), axis=0)
    tl.store(flags + start + slots, alive.to(tl.int32), mask=inside)


def survivors_by_triton(
    boxes: Tensor, groups: Tensor, valid: Tensor, threshold: float, sets: Tensor | None
) -> Tensor:
    rows, count = valid.shape
    flags = valid.to(torch.int32, memory_format=torch.contiguous_format)
    sets = torch.arange(count, device=valid.device).expand(rows, -1) if sets is None else sets
    block = triton.next_power_of_2(count)
    suppress[(rows,)](
        boxes.float().contiguous(),
        groups.int().contiguous(),
        sets.int().contiguous(),
        flags,
        threshold,
        count,
        block,
        num_warps=8,
    )
    return flags.bool()
