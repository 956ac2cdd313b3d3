"""The interface that every detector implements. Shapes are those of `ctaod_core.data.records`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from ctaod_core.data.images import Sides
from ctaod_core.data.records import Detections, DetectorOutput, Images, Regions, Targets
from ctaod_core.errors import InputError


class Detector(nn.Module, ABC):
    """Norm statistics are frozen in training too, so an image's result does not depend on its batch."""

    pixel_mean: Tensor
    pixel_std: Tensor
    long_side: int | None = None  # its own cap at its own short side, if that is not 5/3 of it
    is_square = False  # whether it takes images stretched to a square
    clips_boxes = True  # to the image: those that it reports, and those that it is trained on
    folds_norms = True  # whether each follows the convolution that is registered before it
    shows_losses = True  # and object features
    waits_for_device = False  # such code can be neither compiled whole nor replayed

    def __init__(self, classes: Sequence[str], short_side: int) -> None:
        super().__init__()
        self.classes = tuple(classes)
        self.short_side = short_side  # the size that it was trained for
        for name, values in (("pixel_mean", (0.485, 0.456, 0.406)), ("pixel_std", (0.229, 0.224, 0.225))):
            self.register_buffer(name, 255 * torch.tensor(values), persistent=False)

    @property
    @abstractmethod
    def backbone(self) -> nn.Module:
        """The part that adaptation may change."""

    @property
    def optimised_part(self) -> nn.Module:
        """The part whose norms may be folded, and whose weights rounded."""
        return self

    def sides(self, short_side: int | None = None, long_side: int | None = None) -> Sides:
        """Its own, where none is given."""
        short_side = short_side or self.short_side
        own_cap = self.long_side and self.long_side * short_side // self.short_side
        return Sides(short_side, long_side or own_cap, self.is_square)

    def named(self, classes: Sequence[str] | None, origin: str) -> Self:
        """With these class names in place of its own, if any are given."""
        if classes and len(classes) != len(self.classes):
            raise InputError(f"{origin}: has {len(self.classes)} classes, but `classes` lists {len(classes)}")
        self.classes = tuple(classes or self.classes)
        return self

    def run_backbone(self, images: Images) -> None:
        """For what listens inside it."""
        self.backbone(self.normalised(images))

    @abstractmethod
    def forward(self, images: Images, targets: Targets | None = None) -> DetectorOutput:
        """With `targets`, the regions are those that training learns from, and losses are filled in."""

    @abstractmethod
    def detect(self, images: Images, regions: Regions) -> Detections:
        """Final boxes, best first."""

    @abstractmethod
    def object_features(
        self, images: Images, output: DetectorOutput, targets: Targets
    ) -> tuple[Tensor, Tensor]:
        """(B, N, D) region features of the ground-truth boxes, and (B, N) which boxes have one."""

    def normalised(self, images: Images) -> Tensor:
        """(B, 3, H, W) with zeros on the padding."""
        height, width = images.pixels.shape[2:]
        # Whole rows at a time: broadcasting over three interleaved channels is not vectorised on a CPU.
        rows = images.pixels.permute(0, 2, 3, 1).flatten(2).to(torch.float32, copy=True)  # (B, H, W * 3)
        rows = rows.sub_(self.pixel_mean.repeat(width)).div_(self.pixel_std.repeat(width))
        rows *= (torch.arange(height, device=rows.device) < images.sizes[:, :1]).float()[:, :, None]
        rows *= (torch.arange(3 * width, device=rows.device) < 3 * images.sizes[:, 1:]).float()[:, None]
        return rows.unflatten(2, (width, 3)).permute(0, 3, 1, 2)

    def train(self, mode: bool = True) -> "Detector":
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
        return self
