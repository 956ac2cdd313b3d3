"""RetinaNet (Lin et al., arXiv 1708.02002). Its regions are the anchors with the highest scores."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import sigmoid_focal_loss

from ctaod_core.data.records import Detections, DetectorOutput, Images, Regions, Targets
from ctaod_core.detectors import ARCHITECTURES, boxes
from ctaod_core.detectors.anchors import cell_anchors, centred_inside, per_anchor, tiled
from ctaod_core.detectors.box_head import final_boxes
from ctaod_core.detectors.pyramid import FeaturePyramid
from ctaod_core.detectors.pyramid_detector import PyramidDetector, PyramidSettings
from ctaod_core.detectors.sampling import assign

_STRIDES = (8, 16, 32, 64, 128)
_SCALES = (1, 2 ** (1 / 3), 2 ** (2 / 3))
_OFFSET_WEIGHTS = (1.0, 1.0)
_PRIOR = 0.01  # every score starts here, so that the background does not swamp the first steps


class RetinaNetSettings(PyramidSettings):
    architecture: Literal["retinanet"] = "retinanet"
    tower_convs: int = Field(4, ge=1)
    candidates: PositiveInt = 1000  # anchors that go on to NMS


def _tower(channels: int, depth: int) -> nn.Sequential:
    """Its output is the last hidden layer before its ReLU."""
    layers: list[nn.Module] = []
    for _ in range(depth):
        conv = nn.Conv2d(channels, channels, 3, padding=1)
        nn.init.kaiming_normal_(conv.weight)
        layers += [conv, nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])


def _predictor(channels: int, outputs: int, bias: float) -> nn.Conv2d:
    conv = nn.Conv2d(channels, outputs, 3, padding=1)
    nn.init.normal_(conv.weight, std=0.01)
    conv.bias = nn.Parameter(torch.full((outputs,), bias))
    return conv


@ARCHITECTURES.register("retinanet")
class RetinaNet(PyramidDetector):
    settings_type = RetinaNetSettings
    settings: RetinaNetSettings
    cell_anchors: Tensor

    def __init__(
        self, settings: RetinaNetSettings, classes: Sequence[str], *, pretrained: bool = False
    ) -> None:
        super().__init__(settings, classes, pretrained=pretrained)
        channels, self._per_cell = settings.pyramid_channels, len(_SCALES) * len(settings.aspect_ratios)
        self.pyramid = FeaturePyramid(self.stages, channels, first=1)
        self.coarser = nn.ModuleList(nn.Conv2d(channels, channels, 3, 2, 1) for _ in range(2))
        self.class_tower, self.box_tower = (_tower(channels, settings.tower_convs) for _ in range(2))
        self.classifier = _predictor(channels, self._per_cell * len(classes), -math.log(1 / _PRIOR - 1))
        self.regressor = _predictor(channels, self._per_cell * 4, 0.0)
        sizes = [size * scale for size in settings.anchor_sizes for scale in _SCALES]
        cells = cell_anchors(sizes, settings.aspect_ratios).view(len(_STRIDES), -1, 4)
        self.register_buffer("cell_anchors", cells, persistent=False)
        self.eval()

    def forward(self, images: Images, targets: Targets | None = None) -> DetectorOutput:
        levels = self.pyramid(self.stages(self.normalised(images)))
        levels.append(self.coarser[0](levels[-1]))
        levels.append(self.coarser[1](functional.relu(levels[-1])))
        hidden, anchors = [self.class_tower(level) for level in levels], self._anchors(levels)
        classes = len(self.classes)
        logits = torch.cat([per_anchor(self.classifier(each.relu()), classes) for each in hidden], 1).float()
        offsets = torch.cat(
            [per_anchor(self.regressor(self.box_tower(level).relu()), 4) for level in levels], 1
        ).float()
        inside = centred_inside(anchors, images)

        ranking = torch.where(inside, logits.detach().amax(-1), -torch.inf)
        best = ranking.topk(min(self.settings.candidates, ranking.shape[1])).indices
        scores = boxes.pick(logits.detach(), best).sigmoid()
        regions = Regions(
            anchors[best],
            self._features_at(hidden, best),
            torch.cat([scores, 1 - scores.amax(-1, keepdim=True)], -1),
            boxes.pick(offsets.detach(), best)[:, :, None].expand(-1, -1, classes, -1),
            boxes.pick(inside, best),
        )
        losses = {} if targets is None else anchor_losses(anchors, inside, logits, offsets, targets)
        return DetectorOutput(images.feature_maps(levels, _STRIDES), regions, {}, losses)

    def detect(self, images: Images, regions: Regions) -> Detections:
        return final_boxes(images, regions, self.settings, _OFFSET_WEIGHTS)

    def object_features(
        self, images: Images, output: DetectorOutput, targets: Targets
    ) -> tuple[Tensor, Tensor]:
        """An object's feature is that of the anchor which overlaps it most."""
        levels = [feature_map.values for feature_map in output.feature_maps]
        closest = boxes.iou(targets.xyxy, self._anchors(levels)[None]).argmax(-1)
        return self._features_at([self.class_tower(level) for level in levels], closest), targets.is_object()

    def _anchors(self, levels: Sequence[Tensor]) -> Tensor:
        return torch.cat(
            [tiled(self.cell_anchors[n], levels[n], stride, stride) for n, stride in enumerate(_STRIDES)]
        )

    def _features_at(self, hidden: Sequence[Tensor], anchor: Tensor) -> Tensor:
        cells = torch.cat([per_anchor(each, each.shape[1]) for each in hidden], 1)
        return boxes.pick(cells, anchor // self._per_cell)


def anchor_losses(
    anchors: Tensor, inside: Tensor, logits: Tensor, offsets: Tensor, targets: Targets
) -> dict[str, Tensor]:
    """Each (B,): over all anchors, divided by the image's positive ones."""
    target, positive, negative = assign(anchors[None], inside, targets, low=0.4, high=0.5, rescue=True)
    is_class = boxes.pick(targets.labels, target)[..., None] == torch.arange(
        logits.shape[2], device=logits.device
    )
    focal = sigmoid_focal_loss(logits, (is_class & positive[..., None]).float()).sum(-1)
    distance = (offsets - boxes.encode(boxes.pick(targets.xyxy, target), anchors, _OFFSET_WEIGHTS)).abs()
    count = positive.sum(1).clamp(min=1)
    return {
        "class": (focal * (positive | negative)).sum(1) / count,
        "box": (distance.sum(-1) * positive).sum(1) / count,
    }
