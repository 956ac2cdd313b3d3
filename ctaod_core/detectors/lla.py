"""LLA (Ge et al., arXiv 2101.04307): FCOS, where each object learns at the places that predict it best."""

from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.nn import functional
from torchvision.ops import sigmoid_focal_loss

from ctaod_core.data.records import Targets
from ctaod_core.detectors import ARCHITECTURES, boxes
from ctaod_core.detectors.anchors import whole_cells
from ctaod_core.detectors.dense import (
    RARE,
    DenseMaps,
    Guesses,
    Predictor,
    PyramidDenseDetector,
    TowerSettings,
    focal_loss,
    per_positive,
    tower,
)
from ctaod_core.detectors.sampling import Assignment, is_ignored

_STRIDES = (8, 16, 32, 64, 128)
_BOX_COST, _OUTSIDE_COST = 1.5, 1000.0
_BOX_WEIGHT, _QUALITY_WEIGHT = 2.0, 0.5
_MAX_LOG_REACH = 6.0  # in cells


class LlaSettings(TowerSettings):
    architecture: Literal["lla"] = "lla"
    places: PositiveInt = 10  # that each object claims
    nms_threshold: float = Field(0.6, gt=0, le=1)


@ARCHITECTURES.register("lla")
class Lla(PyramidDenseDetector):
    settings_type = LlaSettings

    def __init__(self, settings: LlaSettings, classes: Sequence[str], *, pretrained: bool = False) -> None:
        super().__init__(settings, classes, whole_cells(_STRIDES), pretrained=pretrained)
        channels = settings.pyramid_channels
        self.class_tower, self.box_tower = (tower(channels, settings.tower_convs) for _ in range(2))
        self.classifier = Predictor(channels, len(classes), bias=RARE)
        self.regressor = Predictor(channels, 5)  # the log distance to each side, and the logit of the IoU
        self.eval()

    def hidden(self, levels: Sequence[Tensor]) -> list[Tensor]:
        return [self.class_tower(level) for level in levels]

    def guess(self, maps: DenseMaps, targets: Targets | None) -> tuple[Guesses, dict[str, Tensor]]:
        levels, hidden, anchors, inside = maps
        logits, boxed = self.classifier(hidden), self.regressor([self.box_tower(each) for each in levels])
        centres, strides = boxes.to_centres(anchors).chunk(2, -1)
        before, after = boxed[..., :4].clamp(max=_MAX_LOG_REACH).exp().chunk(2, -1)
        xyxy, quality = torch.cat([centres - strides * before, centres + strides * after], -1), boxed[..., 4]
        guesses = Guesses((logits.sigmoid() * quality.sigmoid()[..., None]).sqrt(), xyxy)
        if targets is None:
            return guesses, {}
        assignment = assign_by_loss(anchors, inside, logits, xyxy, targets, self.settings.places)
        wanted, positive = boxes.pick(targets.xyxy, assignment.target), assignment.positive
        overlap = boxes.iou(xyxy.detach()[..., None, :], wanted[..., None, :])[..., 0, 0]
        misjudged = functional.binary_cross_entropy_with_logits(quality, overlap, reduction="none")
        return guesses, {
            "class": focal_loss(logits, assignment, targets),
            "box": _BOX_WEIGHT * per_positive(1 - boxes.generalized_iou(xyxy, wanted), positive, assignment),
            "box_quality": _QUALITY_WEIGHT * per_positive(misjudged, positive, assignment),
        }


@torch.no_grad()
def assign_by_loss(
    cells: Tensor, inside: Tensor, logits: Tensor, xyxy: Tensor, targets: Targets, places: int
) -> Assignment:
    """Each object claims its cheapest places, and a contested place goes to the cheaper claim."""
    absent, present = (sigmoid_focal_loss(logits, torch.full_like(logits, each)) for each in (0, 1))
    of_class = (absent.sum(-1, keepdim=True) - absent + present).transpose(1, 2)  # (B, K, A)
    centres, objects = boxes.to_centres(cells)[:, :2], targets.xyxy[:, :, None]
    within = ((objects[..., :2] < centres) & (centres < objects[..., 2:])).all(-1)
    cost = boxes.pick(of_class, targets.labels) + _OUTSIDE_COST * ~within  # (B, N, A)
    cost -= _BOX_COST * boxes.iou(targets.xyxy, xyxy).clamp(min=1e-7).log()
    cost = torch.where(targets.is_object()[..., None] & inside[:, None], cost, torch.inf)
    cheapest = cost.topk(min(places, len(cells)), largest=False)
    best, target = torch.full_like(cost, torch.inf).scatter(2, cheapest.indices, cheapest.values).min(1)
    positive = best.isfinite()
    pixels = torch.cat([centres - 0.5, centres + 0.5], -1)
    return Assignment(target, positive, inside & ~positive & ~is_ignored(pixels[None], targets))
