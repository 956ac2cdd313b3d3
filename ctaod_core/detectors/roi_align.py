"""RoIAlign over all pyramid levels at once, as one weighted lookup in a table of cells.

Equal to torchvision's `MultiScaleRoIAlign` with two samples a side, but fixed in shape and channels-last.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ctaod_core.detectors.boxes import area

GRID = 7
_SAMPLES = 2


def roi_align(levels: Sequence[Tensor], boxes: Tensor, canonical_size: float) -> Tensor:
    """P2 to P5, each (B, C, h, w), and boxes (B, R, 4), to (B, R, GRID, GRID, C) in fp32.

    A box whose side is `canonical_size` reads P4.
    """
    batch, channels, finest_height, finest_width = levels[0].shape
    # fp32, because the backward pass sums many overlapping regions into each cell.
    table = torch.cat(
        [level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels], 1
    ).float()  # (B, cells, C)

    relative_size = area(boxes).clamp(min=1e-12).sqrt() / canonical_size
    level = (4 + relative_size.log2() + 1e-6).floor().clamp(2, 1 + len(levels)).long() - 2  # (B, R)
    shrink = 2**level
    height, width = finest_height // shrink, finest_width // shrink
    # Each level has a quarter of the cells of the one before, so the earlier ones are a geometric sum.
    level_start = (finest_height * finest_width - height * width) * 4 // 3
    start = level_start + torch.arange(batch, device=boxes.device)[:, None] * table.shape[1]

    scaled = boxes / (4 * shrink[..., None])
    rows, row_weights = _taps(scaled[..., 1], scaled[..., 3], height)
    columns, column_weights = _taps(scaled[..., 0], scaled[..., 2], width)
    row_starts = (start[..., None, None] + rows * width[..., None, None]).int()
    # (B, R, GRID, GRID, taps, taps)
    cells = row_starts[:, :, :, None, :, None] + columns.int()[:, :, None, :, None, :]
    weights = row_weights[:, :, :, None, :, None] * column_weights[:, :, None, :, None, :]
    taps = (2 * _SAMPLES) ** 2
    pooled = functional.embedding_bag(
        cells.reshape(-1, taps), table.flatten(0, 1), per_sample_weights=weights.reshape(-1, taps), mode="sum"
    )
    return pooled.view(batch, -1, GRID, GRID, channels)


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
