"""RoIAlign over all pyramid levels at once, as one weighted lookup in a table of cells.

Equal to torchvision's `MultiScaleRoIAlign` with two samples a side, but fixed in shape and channels-last.
The aligned form is detectron2's `ROIAlignV2` with a sampling ratio of 0.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ctaod_core.detectors.boxes import area, sides

GRID = 7
_SAMPLES = 2
# Cells that an aligned bin may read. A level bounds its boxes' area, so this is enough for every box up to
# 5.5 times as long as wide in an image of 800 x 1333.
_ALIGNED_TAPS = 36


def roi_align(
    levels: Sequence[Tensor], boxes: Tensor, canonical_size: float, *, aligned: bool = False
) -> Tensor:
    """P2 to P5, each (B, C, h, w), and boxes (B, R, 4), to (B, R, GRID, GRID, C).

    A box whose side is `canonical_size` reads P4.
    """
    batch, channels, finest_height, finest_width = levels[0].shape
    table = torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels], 1)  # (B, cells, C)
    if table.requires_grad:
        table = table.float()  # the backward pass sums many overlapping regions into each cell

    relative_size = area(boxes).clamp(min=1e-12).sqrt() / canonical_size
    level = (4 + relative_size.log2() + 1e-6).floor().clamp(2, 1 + len(levels)).long() - 2  # (B, R)
    shrink = 2**level
    height, width = finest_height // shrink, finest_width // shrink
    # Each level has a quarter of the cells of the one before, so the earlier ones are a geometric sum.
    level_start = (finest_height * finest_width - height * width) * 4 // 3
    start = level_start + torch.arange(batch, device=boxes.device)[:, None] * table.shape[1]

    scaled = boxes / (4 * shrink[..., None])
    lookup = _aligned_lookup if aligned else _lookup
    cells, weights = lookup(scaled, start, height, width)
    taps, weights = cells.shape[-1], weights.to(table.dtype)
    pooled = functional.embedding_bag(
        cells.reshape(-1, taps), table.flatten(0, 1), per_sample_weights=weights.reshape(-1, taps), mode="sum"
    )
    return pooled.view(batch, -1, GRID, GRID, channels)


def _lookup(boxes: Tensor, start: Tensor, height: Tensor, width: Tensor) -> tuple[Tensor, Tensor]:
    """The table rows that each bin reads and their weights: both (B, R, GRID, GRID, taps).

    `boxes` are in cells. `start`, `height` and `width`, each (B, R), place their levels in the table.
    """
    rows, row_weights = _taps(boxes[..., 1], boxes[..., 3], height)
    columns, column_weights = _taps(boxes[..., 0], boxes[..., 2], width)
    row_starts = (start[..., None, None] + rows * width[..., None, None]).int()
    cells = row_starts[:, :, :, None, :, None] + columns.int()[:, :, None, :, None, :]
    weights = row_weights[:, :, :, None, :, None] * column_weights[:, :, None, :, None, :]
    return cells.flatten(4), weights.flatten(4)


def _taps(low: Tensor, high: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    """Along one axis, the cells that each bin reads and their weights: both (B, R, GRID, 2 * samples)."""
    steps = (torch.arange(GRID * _SAMPLES, device=low.device) + 0.5) / (GRID * _SAMPLES)
    position = low[..., None] + steps * (high - low).clamp(min=1)[..., None]
    last = length[..., None] - 1
    inside = (position >= -1) & (position <= last + 1)
    position = torch.minimum(position.clamp(min=0), last)
    before = position.long()
    fraction = position - before
    cells = torch.stack([before, torch.minimum(before + 1, last)], -1)
    weights = torch.stack([1 - fraction, fraction], -1) * (inside[..., None] / _SAMPLES)
    shape = (*low.shape, GRID, 2 * _SAMPLES)
    return cells.view(shape), weights.view(shape)


def _aligned_lookup(boxes: Tensor, start: Tensor, height: Tensor, width: Tensor) -> tuple[Tensor, Tensor]:
    """As `_lookup`, with as many samples along each side of a bin as that side is cells long.

    n such samples touch n + 1 adjacent cells, so each box lays its taps out as a patch of its own shape.
    """
    wanted = (sides(boxes) / GRID).ceil().clamp(min=1).long()  # (B, R, 2)
    shorter = wanted.amin(-1, keepdim=True).clamp(max=math.isqrt(_ALIGNED_TAPS) - 1)
    across, down = torch.minimum(wanted, _ALIGNED_TAPS // (shorter + 1) - 1).unbind(-1)
    tap, patch_width = torch.arange(_ALIGNED_TAPS, device=boxes.device), across[..., None] + 1
    rows, row_weights = _aligned_taps(boxes[..., 1], boxes[..., 3], height, down, tap // patch_width)
    columns, column_weights = _aligned_taps(boxes[..., 0], boxes[..., 2], width, across, tap % patch_width)
    row_starts = (start[..., None, None] + rows * width[..., None, None]).int()
    cells = row_starts[:, :, :, None] + columns.int()[:, :, None]
    return cells, row_weights[:, :, :, None] * column_weights[:, :, None]


def _aligned_taps(
    low: Tensor, high: Tensor, length: Tensor, samples: Tensor, place: Tensor
) -> tuple[Tensor, Tensor]:
    """Along one axis, cells and weights (B, R, GRID, taps), for taps at `place` (B, R, taps) in the patch."""
    low, high, last, samples = (each[..., None, None] for each in (low, high, length - 1, samples))
    places = torch.arange(_ALIGNED_TAPS // 2, device=low.device)  # a patch is at least two cells wide
    sample, bins = places[:-1], torch.arange(GRID, device=low.device)[:, None]
    size = (high - low) / GRID
    position = low - 0.5 + (bins + (sample + 0.5) / samples) * size  # (B, R, GRID, most samples)
    share = ((sample < samples) & (position >= -1) & (position <= last + 1)) / samples
    position = torch.minimum(position.clamp(min=0), last)
    first = position[..., :1].floor()
    # 1, unless the box got fewer samples than it wanted: its patch then skips cells to span the bin.
    step = (size / samples).clamp(min=1)
    nearness = (1 - (((position - first) / step)[..., None] - places).abs()).clamp(min=0)
    weights = (nearness * share[..., None]).sum(-2)  # (B, R, GRID, places)
    place = place[:, :, None].expand(-1, -1, GRID, -1)
    return torch.minimum((first + place * step).round().long(), last), weights.gather(-1, place)
