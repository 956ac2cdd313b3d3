"""Greedy non-maximum suppression with a fixed-shape result."""

import functools
import logging

import numpy as np
import torch
import torchvision
from torch import Tensor

from ctaod_core.detectors.boxes import iou

log = logging.getLogger(__name__)

_BOXES_PER_CALL = 64


@torch.library.custom_op("ctaod::survivors", mutates_args=())
def survivors(
    boxes: Tensor, groups: Tensor, valid: Tensor, threshold: float, sets: Tensor | None = None
) -> Tensor:
    """(G, N) bool: which boxes survive in each of G independent rows.

    `boxes` (G, N, 4) are sorted best first. Only boxes with equal `groups` (G, N) suppress each other,
    and never those with equal `sets` (G, N).
    """
    if boxes.is_cuda and kernel_agrees(boxes.device):
        from ctaod_core.kernels.nms import survivors_by_triton

        return survivors_by_triton(boxes, groups, valid, threshold, sets)
    if sets is not None:
        return survivors_of_sets(boxes, groups, valid, threshold, sets)
    return survivors_by_torchvision(boxes, groups, valid, threshold)


@survivors.register_fake
def _shape_only(
    boxes: Tensor, groups: Tensor, valid: Tensor, threshold: float, sets: Tensor | None = None
) -> Tensor:
    return valid.new_empty(valid.shape)


def survivors_by_torchvision(boxes: Tensor, groups: Tensor, valid: Tensor, threshold: float) -> Tensor:
    # Groups are moved apart sideways and rows downwards, in fp64 so that the move rounds nothing.
    span = torch.where(valid[..., None], boxes.abs(), 0).max().double() * 2 + 1
    rows = torch.arange(len(valid), device=valid.device)[:, None].expand_as(groups)
    apart = (boxes.double() + torch.stack([groups, rows] * 2, -1) * span).flatten(0, 1)
    keep, index = valid.new_zeros(valid.numel()), valid.flatten().nonzero()[:, 0]
    # Short rows share a call, whose time grows with the square of its boxes.
    ends, start = valid.sum(1).cumsum(0).tolist(), 0
    for end in ends:
        if end - start >= _BOXES_PER_CALL or start < end == ends[-1]:
            own, start = index[start:end], end
            keep[own[torchvision.ops.nms(apart[own], -own.double(), threshold)]] = True
    return keep.view(valid.shape)


def survivors_of_sets(boxes: Tensor, groups: Tensor, valid: Tensor, threshold: float, sets: Tensor) -> Tensor:
    """torchvision's NMS cannot spare a pair."""
    keep = valid.clone()
    for row, usable in enumerate(valid):
        own, group, member = (each[row, usable] for each in (boxes, groups, sets))
        suppresses = (iou(own, own) > threshold) & (group[:, None] == group) & (member[:, None] != member)
        alive = np.ones(len(own), bool)
        for number, spared in enumerate((~suppresses.triu(1)).cpu().numpy()):
            if alive[number]:
                alive &= spared
        keep[row, usable] = torch.from_numpy(alive).to(keep.device)
    return keep


@functools.cache
def kernel_agrees(device: torch.device) -> bool:
    """The Triton kernel needs no host synchronisation, and is used once it has matched torchvision here."""
    generator = torch.Generator().manual_seed(0)
    corners = torch.randint(0, 40, (2, 300, 2), generator=generator).float()
    boxes = torch.cat([corners, corners + torch.randint(10, 40, (2, 300, 2), generator=generator)], -1)
    groups = torch.randint(0, 3, (2, 300), generator=generator)
    valid = torch.rand(2, 300, generator=generator) < 0.9
    sets = torch.randint(0, 5, (2, 300), generator=generator)
    expected = [
        survivors_by_torchvision(boxes, groups, valid, 0.4999),
        survivors_of_sets(boxes, groups, valid, 0.4999, sets),
    ]
    try:
        from ctaod_core.kernels.nms import survivors_by_triton

        given = boxes.to(device), groups.to(device), valid.to(device), 0.4999
        found = [survivors_by_triton(*given, each).cpu() for each in (None, sets.to(device))]
        if not all(map(torch.equal, found, expected)):
            raise ArithmeticError("its results differ from torchvision's")
    except Exception as error:  # Triton or its toolchain may be missing.
        log.warning("Not using the Triton NMS kernel: %s", error)
        return False
    return True
