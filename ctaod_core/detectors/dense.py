"""What one-stage detectors share. Their regions are the anchors or places with the highest scores."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import sigmoid_focal_loss

from ctaod_core.data.records import Detections, DetectorOutput, Images, Regions, Targets
from ctaod_core.detectors import boxes
from ctaod_core.detectors.anchors import centred_inside, per_anchor, tiled
from ctaod_core.detectors.final_boxes import final_boxes
from ctaod_core.detectors.pyramid import FeaturePyramid
from ctaod_core.detectors.pyramid_detector import PyramidDetector, PyramidSettings
from ctaod_core.detectors.sampling import Assignment

RARE = -math.log(99)  # the logit that scores start at, so that the background does not swamp the first steps
_TIE_BREAK = 1e-5  # of IoU, for each pixel between two centres


class DenseSettings(PyramidSettings):
    candidates: PositiveInt = 4096  # that go on to NMS; each person of a crowd takes about ten
    max_detections: PositiveInt = 300


class TowerSettings(DenseSettings):
    tower_convs: int = Field(4, ge=1)


class DenseMaps(NamedTuple):
    levels: Sequence[Tensor]
    hidden: Sequence[Tensor]
    anchors: Tensor  # (A, 4)
    inside: Tensor  # (B, A) bool, false on padding


class Guesses(NamedTuple):
    """One for each of A anchors."""

    scores: Tensor  # (B, A, K)
    xyxy: Tensor  # (B, A, 4)
    offsets: Tensor | None = None  # (B, A, 4) from `xyxy`, so that only the best need be decoded


def tower(channels: int, depth: int) -> nn.Sequential:
    """Its output is the last hidden layer before its ReLU."""
    layers: list[nn.Module] = []
    for _ in range(depth):
        conv = nn.Conv2d(channels, channels, 3, padding=1)
        nn.init.kaiming_normal_(conv.weight)
        layers += [conv, nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])


class Predictor(nn.Conv2d):
    """From each level's hidden layer to (B, A, values), in fp32."""

    def __init__(self, channels: int, values: int, per_cell: int = 1, bias: float = 0.0) -> None:
        super().__init__(channels, per_cell * values, 3, padding=1)
        self._values = values
        nn.init.normal_(self.weight, std=0.01)
        self.bias = nn.Parameter(torch.full((per_cell * values,), bias))

    def forward(self, hidden: Sequence[Tensor]) -> Tensor:  # type: ignore[override]
        outputs = (functional.conv2d(each.relu(), self.weight, self.bias, padding=1) for each in hidden)
        return torch.cat([per_anchor(each, self._values) for each in outputs], 1).float()


class DenseDetector(PyramidDetector):
    offset_weights: ClassVar[tuple[float, float]] = (1.0, 1.0)
    finest_stride: ClassVar[int] = 8  # of the hidden layers; each further one has twice that
    strides: tuple[int, ...]  # of its levels
    cell_anchors: Tensor  # (levels that predict, anchors of a cell, 4)

    @abstractmethod
    def levels(self, stages: list[Tensor]) -> list[Tensor]:
        """The feature maps, from the backbone's."""

    @abstractmethod
    def hidden(self, levels: Sequence[Tensor]) -> list[Tensor]:
        """What classes are read from, before its ReLU. An anchor's feature is its cell's."""

    @abstractmethod
    def guess(self, maps: DenseMaps, targets: Targets | None) -> tuple[Guesses, dict[str, Tensor]]:
        """With `targets`, each image's losses too."""

    def forward(self, images: Images, targets: Targets | None = None) -> DetectorOutput:
        hidden = self.hidden(levels := self.levels(self.stages(self.normalised(images))))
        inside = centred_inside(anchors := self._anchors(hidden), images)
        guesses, losses = self.guess(DenseMaps(levels, hidden, anchors, inside), targets)
        ranking = torch.where(inside, guesses.scores.detach().amax(-1), -1)
        best = ranking.topk(min(self.settings.candidates, ranking.shape[1])).indices
        scores, xyxy = (boxes.pick(each.detach(), best) for each in guesses[:2])
        offsets = (
            torch.zeros_like(xyxy) if guesses.offsets is None else boxes.pick(guesses.offsets.detach(), best)
        )
        regions = Regions(
            xyxy,
            self._features_at(hidden, best),
            torch.cat([scores, 1 - scores.amax(-1, keepdim=True)], -1),
            offsets[:, :, None],
            boxes.pick(inside, best),
        )
        return DetectorOutput(images.feature_maps(levels, self.strides), regions, {}, losses)

    def detect(self, images: Images, regions: Regions) -> Detections:
        return final_boxes(images, regions, self.settings, self.offset_weights)

    def object_features(
        self, images: Images, output: DetectorOutput, targets: Targets
    ) -> tuple[Tensor, Tensor]:
        """An object's feature is that of the anchor which overlaps it most, and of those the most central."""
        hidden = self.hidden([feature_map.values for feature_map in output.feature_maps])
        anchors = self._anchors(hidden)[None]
        apart = torch.cdist(boxes.to_centres(targets.xyxy)[..., :2], boxes.to_centres(anchors)[..., :2])
        closest = (boxes.iou(targets.xyxy, anchors) - _TIE_BREAK * apart).argmax(-1)
        return self._features_at(hidden, closest), targets.is_object()

    def _anchors(self, hidden: Sequence[Tensor]) -> Tensor:
        strides = [self.finest_stride * 2**number for number in range(len(hidden))]
        return torch.cat(
            [tiled(self.cell_anchors[n], hidden[n], each, each) for n, each in enumerate(strides)]
        )

    def _features_at(self, hidden: Sequence[Tensor], anchor: Tensor) -> Tensor:
        cells = torch.cat([per_anchor(each, each.shape[1]) for each in hidden], 1)
        return boxes.pick(cells, anchor // self.cell_anchors.shape[1])


class PyramidDenseDetector(DenseDetector):
    """On P3 to P5, and on coarser levels that strided convolutions make."""

    def __init__(
        self, settings: Any, classes: Sequence[str], cell_anchors: Tensor, *, pretrained: bool
    ) -> None:
        super().__init__(settings, classes, pretrained=pretrained)
        channels, self.strides = (
            settings.pyramid_channels,
            tuple(self.finest_stride * 2**n for n in range(len(cell_anchors))),
        )
        self.pyramid = FeaturePyramid(self.stages, channels, first=1)
        self.coarser = nn.ModuleList(nn.Conv2d(channels, channels, 3, 2, 1) for _ in self.strides[3:])
        self.register_buffer("cell_anchors", cell_anchors, persistent=False)

    def levels(self, stages: list[Tensor]) -> list[Tensor]:
        levels: list[Tensor] = self.pyramid(stages)
        for number, conv in enumerate(self.coarser):
            levels.append(conv(functional.relu(levels[-1]) if number else levels[-1]))
        return levels


def wanted_classes(assignment: Assignment, targets: Targets, classes: int) -> Tensor:
    """(B, A, K) bool."""
    labels = boxes.pick(targets.labels, assignment.target)[..., None]
    return (labels == torch.arange(classes, device=labels.device)) & assignment.positive[..., None]


def per_positive(losses: Tensor, counted: Tensor, assignment: Assignment) -> Tensor:
    """(B,) from (B, A): the sum of those that count, over the image's number of positives."""
    return (losses * counted).sum(1) / assignment.positive.sum(1).clamp(min=1)


def focal_loss(logits: Tensor, assignment: Assignment, targets: Targets) -> Tensor:
    focal = sigmoid_focal_loss(logits, wanted_classes(assignment, targets, logits.shape[2]).float()).sum(-1)
    return per_positive(focal, assignment.positive | assignment.negative, assignment)


def anchor_losses(
    anchors: Tensor,
    assignment: Assignment,
    logits: Tensor,
    offsets: Tensor,
    targets: Targets,
    weights: tuple[float, float] = DenseDetector.offset_weights,
    smooth_below: float = 0.0,
) -> dict[str, Tensor]:
    wanted = boxes.encode(boxes.pick(targets.xyxy, assignment.target), anchors, weights)
    distance = functional.smooth_l1_loss(offsets, wanted, beta=smooth_below, reduction="none").sum(-1)
    return {
        "class": focal_loss(logits, assignment, targets),
        "box": per_positive(distance, assignment.positive, assignment),
    }
