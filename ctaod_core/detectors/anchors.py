"""Anchors, and reading a convolutional head's output in their order."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ctaod_core.data.records import Images
from ctaod_core.detectors import boxes


def cell_anchors(sizes: Sequence[float], aspect_ratios: Sequence[float]) -> Tensor:
    """(sizes, ratios, 4) around the origin. A ratio is height over width."""
    tall = torch.tensor(aspect_ratios).sqrt()
    half = torch.tensor(sizes)[:, None, None] * torch.stack([1 / tall, tall], -1) / 2
    return torch.cat([-half, half], -1)


def whole_cells(strides: Sequence[int]) -> Tensor:
    """(strides, 1, 4): for a detector without anchors, each cell's own square."""
    return torch.tensor([[[0.0, 0.0, stride, stride]] for stride in strides])


def tiled(cell: Tensor, level: Tensor, down: int, across: int) -> Tensor:
    """(h * w * A, 4): the anchors `cell` (A, 4) at each place of a map, so many pixels apart."""
    rows = torch.arange(level.shape[2], device=level.device) * down
    columns = torch.arange(level.shape[3], device=level.device) * across
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return (torch.stack([x, y, x, y], -1)[:, :, None] + cell).reshape(-1, 4)


def per_anchor(output: Tensor, values: int) -> Tensor:
    """(B, A * values, h, w) to (B, h * w * A, values)."""
    return output.permute(0, 2, 3, 1).reshape(output.shape[0], -1, values)


def centred_inside(anchors: Tensor, images: Images) -> Tensor:
    """(B, anchors): false for those on padding."""
    return (boxes.to_centres(anchors)[None, :, :2] < images.extent()[:, None, :2]).all(-1)
