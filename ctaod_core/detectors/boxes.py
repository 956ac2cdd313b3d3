"""Batched geometry on xyxy boxes."""

import math

import torch
from torch import Tensor

_MAX_LOG_GROWTH = math.log(1000 / 16)
_TINY = 1e-6


def sides(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersection(first: Tensor, second: Tensor) -> Tensor:
    """(..., M, 4) and (..., N, 4) to (..., M, N)."""
    # Contiguous coordinates let the CPU vectorise over the long axis.
    a = first.movedim(-1, 0).contiguous()[..., :, None]
    b = second.movedim(-1, 0).contiguous()[..., None, :]
    width = (torch.minimum(a[2], b[2]) - torch.maximum(a[0], b[0])).clamp(min=0)
    height = (torch.minimum(a[3], b[3]) - torch.maximum(a[1], b[1])).clamp(min=0)
    return width * height


def iou(first: Tensor, second: Tensor, shared: Tensor | None = None) -> Tensor:
    """(..., M, N). Pass `shared` where the intersection is already known."""
    shared = intersection(first, second) if shared is None else shared
    return shared / (area(first)[..., :, None] + area(second)[..., None, :] - shared).clamp(min=_TINY)


def generalized_iou(first: Tensor, second: Tensor) -> Tensor:
    """Elementwise, with broadcasting."""
    inner = torch.minimum(first[..., 2:], second[..., 2:]) - torch.maximum(first[..., :2], second[..., :2])
    outer = torch.maximum(first[..., 2:], second[..., 2:]) - torch.minimum(first[..., :2], second[..., :2])
    shared, hull = inner.clamp(min=0).prod(-1), outer.prod(-1).clamp(min=_TINY)
    union = (area(first) + area(second) - shared).clamp(min=_TINY)
    return shared / union - (hull - union) / hull


def clip(boxes: Tensor, extent: Tensor) -> Tensor:
    """(B, N, 4) boxes held inside images of (B, 4) extent."""
    return torch.minimum(boxes.clamp(min=0), extent[:, None])


def to_centres(boxes: Tensor) -> Tensor:
    return torch.cat([boxes[..., :2] + 0.5 * sides(boxes), sides(boxes)], -1)


def from_centres(boxes: Tensor) -> Tensor:
    return torch.cat([boxes[..., :2] - 0.5 * boxes[..., 2:], boxes[..., :2] + 0.5 * boxes[..., 2:]], -1)


def encode(boxes: Tensor, references: Tensor, weights: tuple[float, float]) -> Tensor:
    """R-CNN's offsets. Finite for empty slots too, since a mask does not stop a NaN gradient."""
    box, reference = to_centres(boxes), to_centres(references)
    size = reference[..., 2:].clamp(min=_TINY)
    shift = (box[..., :2] - reference[..., :2]) / size
    return torch.cat([weights[0] * shift, weights[1] * (box[..., 2:].clamp(min=_TINY) / size).log()], -1)


def decode(offsets: Tensor, references: Tensor, weights: tuple[float, float]) -> Tensor:
    reference = to_centres(references)
    centre = reference[..., :2] + offsets[..., :2] / weights[0] * reference[..., 2:]
    size = reference[..., 2:] * (offsets[..., 2:] / weights[1]).clamp(max=_MAX_LOG_GROWTH).exp()
    return from_centres(torch.cat([centre, size], -1))


def pick(values: Tensor, index: Tensor) -> Tensor:
    """Rows `index` (B, M) of each image's `values` (B, N, ...)."""
    return values[torch.arange(values.shape[0], device=index.device)[:, None], index]
