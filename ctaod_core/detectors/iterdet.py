"""IterDet (Rukhovich et al., arXiv 2005.05708): a further pass sees the boxes so far, and finds the rest."""

from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from ctaod_core import seeded
from ctaod_core.data.records import Detections, DetectorOutput, Images, Regions, Targets
from ctaod_core.detectors import ARCHITECTURES
from ctaod_core.detectors.faster_rcnn import FasterRcnn, FasterRcnnSettings
from ctaod_core.detectors.final_boxes import best_of

_HISTORY = seeded.salt("history")


class IterDetSettings(FasterRcnnSettings):
    architecture: Literal["iterdet"] = "iterdet"  # type: ignore[assignment]
    passes: int = Field(2, ge=1, le=8)
    score_threshold: float = Field(0.01, ge=0, lt=1)
    max_detections: PositiveInt = 1000


@ARCHITECTURES.register("iterdet")
class IterDet(FasterRcnn):
    """Its maps and regions are those of the first pass, which is Faster R-CNN's. `detect` runs the rest."""

    settings_type = IterDetSettings
    settings: IterDetSettings

    def __init__(
        self, settings: IterDetSettings, classes: Sequence[str], *, pretrained: bool = False
    ) -> None:
        super().__init__(settings, classes, pretrained=pretrained)
        # Without a bias, an empty history adds nothing.
        self.history = nn.Conv2d(1, self.stages.stem_channels(), 3, 2, 1, bias=False)

    def forward(self, images: Images, targets: Targets | None = None) -> DetectorOutput:
        if targets is None:
            return super().forward(images)
        known = already_found(targets)
        return self._pass(images, targets.xyxy, known, targets._replace(valid=targets.valid & ~known))

    @torch.no_grad()
    def detect(self, images: Images, regions: Regions) -> Detections:
        found, is_rounded = super().detect(images, regions), self.history.weight.dtype == torch.bfloat16
        for _ in range(self.settings.passes - 1):
            with torch.autocast(images.pixels.device.type, torch.bfloat16, enabled=is_rounded):
                regions = self._pass(images, found.xyxy, found.valid).regions
            found = Detections._make(
                torch.cat(each, 1) for each in zip(found, super().detect(images, regions), strict=True)
            )
        return best_of(found, self.settings.max_detections)

    def _pass(
        self, images: Images, xyxy: Tensor, known: Tensor, targets: Targets | None = None
    ) -> DetectorOutput:
        history = self.history(history_map(xyxy, known, *images.pixels.shape[2:]))
        return self.from_stages(self.stages(self.normalised(images), history), images, targets)


def already_found(targets: Targets) -> Tensor:
    """(B, N): a random 0 to n - 1 of each image's n objects."""
    is_object = targets.is_object()
    noise = seeded.uniform(targets.seeds + _HISTORY, 1 + is_object.shape[1])
    rank = torch.where(is_object, noise[:, 1:], 2).argsort().argsort()
    return rank < (noise[:, :1] * is_object.sum(1, keepdim=True)).floor()


def history_map(xyxy: Tensor, known: Tensor, height: int, width: int) -> Tensor:
    """(B, 1, height, width): how many of the `known` (B, N) boxes hold each pixel's centre."""

    def spanned(axis: int, length: int) -> Tensor:
        centres = torch.arange(length, device=xyxy.device) + 0.5
        return (
            (xyxy[..., axis, None] <= centres) & (centres < xyxy[..., axis + 2, None]) & known[..., None]
        ).float()

    return (spanned(1, height).transpose(1, 2) @ spanned(0, width))[:, None]
