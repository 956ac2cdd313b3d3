"""Assigning anchors or proposals to ground truth, and drawing a fixed number of them to learn from."""

from typing import NamedTuple

import torch
from torch import Tensor

from ctaod_core.data.records import Targets
from ctaod_core.detectors.boxes import area, intersection, iou
from ctaod_core.seeded import uniform

_IGNORED_SHARE = 0.5  # a candidate with more of its area in an ignore region is not background


class Assignment(NamedTuple):
    target: Tensor  # (B, M) the slot of the best-overlapping object
    positive: Tensor  # (B, M) bool
    negative: Tensor  # (B, M) bool; a candidate that is neither gives no loss


class Sample(NamedTuple):
    chosen: Tensor  # (B, S) indices into the candidates
    positive: Tensor  # (B, S) bool
    valid: Tensor  # (B, S) bool

    def shares(self) -> Tensor:
        return shares_of(self.valid)


def shares_of(counted: Tensor) -> Tensor:
    """(B, S) weights that turn a sum over an image's sample into its mean."""
    return counted / counted.sum(1, keepdim=True).clamp(min=1)


def assign(
    candidates: Tensor, valid: Tensor, targets: Targets, *, low: float, high: float, rescue: bool = False
) -> Assignment:
    """IoU from `high` is positive, under `low` negative. `rescue` adds each object's best match."""
    if valid.is_cuda or torch.compiler.is_compiling():
        return _assign(candidates, valid, targets, low, high, rescue)
    # Most slots are empty, and a CPU would pass over all of them a dozen times.
    each = []
    for image, own in enumerate(candidates.expand(len(valid), -1, -1).split(1)):
        slots = int(targets.valid[image].cumsum(0).argmax()) + 1
        filled = Targets._make(
            [*(field[image, None, :slots] for field in targets[:-1]), targets.seeds[image, None]]
        )
        each.append(_assign(own, valid[image, None], filled, low, high, rescue))
    return Assignment._make(map(torch.cat, zip(*each, strict=True)))


def _assign(
    candidates: Tensor, valid: Tensor, targets: Targets, low: float, high: float, rescue: bool
) -> Assignment:
    shared = intersection(targets.xyxy, candidates)  # (B, N, M)
    overlap = iou(targets.xyxy, candidates, shared) * targets.is_object()[..., None]
    best, target = overlap.max(1)
    positive = best >= high
    if rescue:
        best_of_object = (overlap * valid[:, None]).amax(2, keepdim=True).clamp(min=1e-9)
        positive = positive | ((overlap - best_of_object).amax(1) >= 0)
    negative = (best < low) & ~positive & ~is_ignored(candidates, targets, shared)
    return Assignment(target, positive & valid, negative & valid)


def is_ignored(candidates: Tensor, targets: Targets, shared: Tensor | None = None) -> Tensor:
    """(B, M). Pass `shared` where their intersection is already known."""
    shared = intersection(targets.xyxy, candidates) if shared is None else shared
    return (shared * (targets.valid & targets.ignore)[..., None]).amax(1) > _IGNORED_SHARE * area(candidates)


def draw(assignment: Assignment, seeds: Tensor, size: int, positive_share: float) -> Sample:
    """Up to `size` candidates per image, at most `positive_share` of them positive."""
    count = assignment.positive.shape[1]
    noise = uniform(seeds, count)
    drawn, index = torch.where(assignment.positive, noise, -1).topk(min(int(size * positive_share), count))
    positive = torch.zeros_like(assignment.positive).scatter(1, index, drawn >= 0)
    priority = torch.where(positive, noise + 2, torch.where(assignment.negative, noise, -1))
    drawn, index = priority.topk(min(size, count))
    return Sample(index, drawn >= 2, drawn >= 0)
