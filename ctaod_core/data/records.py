"""Padded tensors with validity masks.

Shapes: B images, N box slots, R regions, K classes, D region feature size, C channels.
Coordinates are xyxy in pixels of the resized image.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Images(NamedTuple):
    pixels: Tensor  # (B, 3, H, W) uint8 RGB, channels-last, each image at the top left
    sizes: Tensor  # (B, 2) int64 height and width before padding

    def to(self, device: torch.device) -> "Images":
        return Images._make(field.to(device, non_blocking=True) for field in self)

    def mask(self, height: int, width: int, stride: int) -> Tensor:
        """(B, 1, height, width): the cells of a map with this stride that start inside the image."""
        rows = torch.arange(height, device=self.sizes.device) * stride < self.sizes[:, :1]
        columns = torch.arange(width, device=self.sizes.device) * stride < self.sizes[:, 1:]
        return rows[:, None, :, None] & columns[:, None, None, :]

    def feature_maps(self, levels: Sequence[Tensor], strides: Sequence[int]) -> list["FeatureMap"]:
        return [
            FeatureMap(level, self.mask(level.shape[2], level.shape[3], stride))
            for level, stride in zip(levels, strides, strict=True)
        ]

    def extent(self) -> Tensor:
        """(B, 4): width, height, width, height."""
        return self.sizes.flip(1).repeat(1, 2).float()


class Detections(NamedTuple):
    xyxy: Tensor  # (B, N, 4)
    labels: Tensor  # (B, N) int64 index into the detector's classes
    scores: Tensor  # (B, N)
    valid: Tensor  # (B, N) bool


class Targets(NamedTuple):
    xyxy: Tensor  # (B, N, 4)
    visible: Tensor  # (B, N, 4) the part that nothing hides
    labels: Tensor  # (B, N) int64
    ignore: Tensor  # (B, N) bool: a region that is neither an object nor background
    valid: Tensor  # (B, N) bool
    seeds: Tensor  # (B,) int64: an image's random choices do not depend on its batch or worker

    def to(self, device: torch.device) -> "Targets":
        return Targets._make(field.to(device, non_blocking=True) for field in self)

    def is_object(self) -> Tensor:
        return self.valid & ~self.ignore


class FeatureMap(NamedTuple):
    values: Tensor  # (B, C, h, w)
    mask: Tensor  # (B, 1, h, w) bool, false on padding

    def pooled(self) -> Tensor:
        """(B, C) in fp32: each image's mean, padding left out."""
        # Channels last and one type throughout: a CPU vectorises neither pass otherwise.
        cells = self.values.permute(0, 2, 3, 1) * self.mask.permute(0, 2, 3, 1).to(self.values.dtype)
        return cells.sum((1, 2), dtype=torch.float32) / self.mask.sum((2, 3))


class Regions(NamedTuple):
    """Proposals of a two-stage detector, top anchors of a one-stage one, or queries of a DETR."""

    xyxy: Tensor  # (B, R, 4), without gradient
    features: Tensor  # (B, R, D)
    probabilities: Tensor  # (B, R, K + 1) fp32, background last, without gradient
    regression: Tensor  # (B, R, ...) what the detector needs to turn a region into a final box
    valid: Tensor  # (B, R) bool


class TrainingRegions(NamedTuple):
    """The proposals that a second stage learns from, and what it should say of each."""

    xyxy: Tensor  # (B, R, 4)
    shares: Tensor  # (B, R) of the image's loss; 0 in empty slots
    positive: Tensor  # (B, R) bool
    target: Tensor  # (B, R) the slot of a positive region's object
    labels: Tensor  # (B, R), with K for background
    offsets: Tensor  # (B, R, 4)


class SecondStage(NamedTuple):
    regions: TrainingRegions
    grids: Tensor  # (B, R, G, G, C): the RoI features


class DetectorOutput(NamedTuple):
    """The same in training and evaluation. Without targets, both loss tables are empty."""

    feature_maps: list[FeatureMap]
    regions: Regions
    region_losses: dict[str, Tensor]  # each (B, R); summing over R gives an image's loss
    image_losses: dict[str, Tensor]  # each (B,): losses that belong to no region
    second_stage: SecondStage | None = None  # of a proposal-based detector, with targets

    def losses_of_images(self) -> dict[str, Tensor]:
        """Each (B,). Those of localisation have `box` in their name."""
        return {name: losses.sum(1) for name, losses in self.region_losses.items()} | self.image_losses

    def mean_losses(self) -> dict[str, Tensor]:
        """Each loss as a scalar: the mean over the images."""
        return {name: losses.mean() for name, losses in self.losses_of_images().items()}
