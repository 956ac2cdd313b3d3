"""RetinaNet (Lin et al., arXiv 1708.02002): nine anchors a cell on P3 to P7, and focal loss."""

from collections.abc import Sequence
from typing import Literal

from pydantic import PositiveInt
from torch import Tensor

from ctaod_core.data.records import Targets
from ctaod_core.detectors import ARCHITECTURES
from ctaod_core.detectors.anchors import cell_anchors
from ctaod_core.detectors.dense import (
    RARE,
    DenseMaps,
    Guesses,
    Predictor,
    PyramidDenseDetector,
    TowerSettings,
    anchor_losses,
    tower,
)
from ctaod_core.detectors.pyramid_detector import AnchorSettings
from ctaod_core.detectors.sampling import assign

_SCALES = (1, 2 ** (1 / 3), 2 ** (2 / 3))


class RetinaNetSettings(TowerSettings, AnchorSettings):
    architecture: Literal["retinanet"] = "retinanet"
    candidates: PositiveInt = 1000
    max_detections: PositiveInt = 100


@ARCHITECTURES.register("retinanet")
class RetinaNet(PyramidDenseDetector):
    settings_type = RetinaNetSettings

    def __init__(
        self, settings: RetinaNetSettings, classes: Sequence[str], *, pretrained: bool = False
    ) -> None:
        sizes = [size * scale for size in settings.anchor_sizes for scale in _SCALES]
        cells = cell_anchors(sizes, settings.aspect_ratios).view(len(settings.anchor_sizes), -1, 4)
        super().__init__(settings, classes, cells, pretrained=pretrained)
        channels = settings.pyramid_channels
        self.class_tower, self.box_tower = (tower(channels, settings.tower_convs) for _ in range(2))
        self.classifier = Predictor(channels, len(classes), cells.shape[1], RARE)
        self.regressor = Predictor(channels, 4, cells.shape[1])
        self.eval()

    def hidden(self, levels: Sequence[Tensor]) -> list[Tensor]:
        return [self.class_tower(level) for level in levels]

    def guess(self, maps: DenseMaps, targets: Targets | None) -> tuple[Guesses, dict[str, Tensor]]:
        levels, hidden, anchors, inside = maps
        logits = self.classifier(hidden)
        offsets = self.regressor([self.box_tower(level) for level in levels])
        guesses = Guesses(logits.sigmoid(), anchors.expand_as(offsets), offsets)
        if targets is None:
            return guesses, {}
        assignment = assign(anchors[None], inside, targets, low=0.4, high=0.5, rescue=True)
        return guesses, anchor_losses(anchors, assignment, logits, offsets, targets)
