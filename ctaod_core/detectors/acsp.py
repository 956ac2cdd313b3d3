"""ACSP (Wang, arXiv 2002.09053): maps of objects' centres and heights, at a quarter of the image's size."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional

from ctaod_core.data.records import Targets
from ctaod_core.detectors import ARCHITECTURES, boxes
from ctaod_core.detectors.anchors import whole_cells
from ctaod_core.detectors.dense import (
    RARE,
    DenseDetector,
    DenseMaps,
    DenseSettings,
    Guesses,
    Predictor,
    per_positive,
    wanted_classes,
)
from ctaod_core.detectors.pyramid import conv_block
from ctaod_core.detectors.sampling import Assignment, is_ignored

_STRIDE = 4
_SIZE_RADIUS = 2  # cells around a centre that learn its object's size
_CENTRE_WEIGHT, _SIZE_WEIGHT, _OFFSET_WEIGHT = 0.01, 0.05, 0.1
_FIRST_LENGTH = 10.0  # of each stage's vectors; it is learnt
_LEAST_LENGTH = 1e-2  # padding can be exactly zero
_FIRST_LOG_SIDE, _MAX_LOG_SIDE = math.log(32), math.log(8192)
_UPRIGHT = ("person", "pedestrian")


class AcspSettings(DenseSettings):
    architecture: Literal["acsp"] = "acsp"
    # A person's width, as a share of the height. With none, and for other classes, it is predicted.
    person_width: PositiveFloat | None = 0.36
    score_threshold: float = Field(0.1, ge=0, lt=1)


@ARCHITECTURES.register("acsp")
class Acsp(DenseDetector):
    settings_type = AcspSettings
    finest_stride = _STRIDE
    upright: Tensor

    def __init__(self, settings: AcspSettings, classes: Sequence[str], *, pretrained: bool = False) -> None:
        super().__init__(settings, classes, pretrained=pretrained)
        channels, widths = settings.pyramid_channels, self.stages.channels
        self.strides = self.stages.strides
        self.lateral = nn.ModuleList(conv_block(width, channels, 1, norm=False) for width in widths)
        self.lengths = nn.Parameter(torch.full((len(widths), channels, 1, 1), _FIRST_LENGTH))
        self.fusion = conv_block(len(widths) * channels, channels, 3, norm=False)
        self.centres = Predictor(channels, len(classes), bias=RARE)
        self.sizes, self.offsets = Predictor(channels, 2), Predictor(channels, 2)
        upright = [name.lower() in _UPRIGHT and bool(settings.person_width) for name in classes]
        self.register_buffer("upright", torch.tensor(upright), persistent=False)
        self.register_buffer("cell_anchors", whole_cells([_STRIDE]), persistent=False)
        self.eval()

    def levels(self, stages: list[Tensor]) -> list[Tensor]:
        return [lateral(stage) for lateral, stage in zip(self.lateral, stages, strict=True)]

    def hidden(self, levels: Sequence[Tensor]) -> list[Tensor]:
        enlarged = [
            functional.interpolate(
                functional.normalize(level, eps=_LEAST_LENGTH) * length,
                scale_factor=stride / _STRIDE,
                mode="bilinear",
            )
            for level, length, stride in zip(levels, self.lengths, self.strides, strict=True)
        ]
        return [self.fusion(torch.cat(enlarged, 1))]

    def guess(self, maps: DenseMaps, targets: Targets | None) -> tuple[Guesses, dict[str, Tensor]]:
        _, hidden, anchors, inside = maps
        logits, offsets, log_sides = (
            self.centres(hidden),
            self.offsets(hidden),
            self.sizes(hidden) + _FIRST_LOG_SIDE,
        )
        middles = boxes.to_centres(anchors)[:, :2]
        width, height = log_sides.clamp(max=_MAX_LOG_SIDE).exp().unbind(-1)
        width = torch.where(
            self.upright[logits.argmax(-1)], (self.settings.person_width or 0) * height, width
        )
        found = torch.cat([middles + _STRIDE * offsets, torch.stack([width, height], -1)], -1)
        guesses = Guesses(logits.sigmoid(), boxes.from_centres(found))
        if targets is None:
            return guesses, {}

        closeness, target, distance = centre_maps(middles, inside, targets)
        is_centre = (distance == 0) & inside
        assignment = Assignment(target, is_centre, inside & ~is_centre & ~is_ignored(anchors[None], targets))
        own_class = wanted_classes(assignment._replace(positive=closeness > 0), targets, logits.shape[2])
        missed = (1 - guesses.scores).square() * -functional.logsigmoid(logits)
        false = (
            (1 - closeness[..., None] * own_class) ** 4
            * guesses.scores.square()
            * -functional.logsigmoid(-logits)
        )
        focal = torch.where(own_class & is_centre[..., None], missed, false).sum(-1)

        centre, sides = boxes.to_centres(boxes.pick(targets.xyxy, target)).chunk(2, -1)
        wrong_width, wrong_height = (log_sides / sides.clamp(min=2).log() - 1).abs().unbind(-1)
        wrong_size = wrong_height + wrong_width * ~self.upright[boxes.pick(targets.labels, target)]
        near = assignment._replace(positive=(distance <= _SIZE_RADIUS) & inside)
        shifted = functional.smooth_l1_loss(offsets, (centre - middles) / _STRIDE, reduction="none").sum(-1)
        return guesses, {
            "class": _CENTRE_WEIGHT * per_positive(focal, is_centre | assignment.negative, assignment),
            "box": _SIZE_WEIGHT * per_positive(wrong_size, near.positive, near),
            "box_offset": _OFFSET_WEIGHT * per_positive(shifted, is_centre, assignment),
        }


def centre_maps(middles: Tensor, inside: Tensor, targets: Targets) -> tuple[Tensor, Tensor, Tensor]:
    """For cells with these middles (A, 2), each (B, A): the highest Gaussian of an object over the cell,
    that object's slot, and the distance in cells from its centre, which is infinite without one.
    """
    centres, sides = (boxes.to_centres(targets.xyxy)[:, :, None] / _STRIDE).chunk(2, -1)
    cells = (middles / _STRIDE).floor()
    # A centre outside the image is learnt at the nearest cell, whose offset reaches it.
    last = (cells * inside[..., None]).amax(1)[:, None, None]
    apart = (cells - torch.minimum(centres.floor().clamp(min=0), last)).abs()  # (B, N, A, 2)
    deviation = 0.15 * sides + 0.35  # OpenCV's for a kernel of that size
    covers = (apart <= sides / 2).all(-1) & targets.is_object()[..., None]
    closeness, target = ((apart / deviation).square().sum(-1).mul(-0.5).exp() * covers).max(1)
    distance = apart.amax(-1).gather(1, target[:, None])[:, 0]
    return closeness, target, torch.where(closeness > 0, distance, torch.inf)
