"""ALFNet (Liu et al., ECCV 2018): one dense predictor's boxes are the anchors of a stricter one."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from ctaod_core.data.records import Targets
from ctaod_core.detectors import ARCHITECTURES, boxes
from ctaod_core.detectors.anchors import cell_anchors
from ctaod_core.detectors.dense import (
    RARE,
    DenseMaps,
    DenseSettings,
    Guesses,
    Predictor,
    PyramidDenseDetector,
    anchor_losses,
    tower,
)
from ctaod_core.detectors.sampling import assign

_OVERLAPS = (
    (0.3, 0.5),
    (0.4, 0.65),
)  # of each step: under the first is background, from the second an object


class AlfNetSettings(DenseSettings):
    architecture: Literal["alfnet"] = "alfnet"
    # Two for each of P3 to P6.
    anchor_widths: tuple[PositiveFloat, ...] = Field(
        (16, 24, 32, 48, 64, 80, 128, 160), min_length=8, max_length=8
    )
    width_ratio: PositiveFloat = 0.41  # of an anchor's width to its height
    score_threshold: float = Field(0.1, ge=0, lt=1)


@ARCHITECTURES.register("alfnet")
class AlfNet(PyramidDenseDetector):
    settings_type = AlfNetSettings
    offset_weights = (10.0, 5.0)

    def __init__(self, settings: AlfNetSettings, classes: Sequence[str], *, pretrained: bool = False) -> None:
        sizes = [width / settings.width_ratio**0.5 for width in settings.anchor_widths]
        cells = cell_anchors(sizes, [1 / settings.width_ratio]).view(-1, 2, 4)
        super().__init__(settings, classes, cells, pretrained=pretrained)
        channels = settings.pyramid_channels
        self.towers = nn.ModuleList(tower(channels, 1) for _ in _OVERLAPS)
        self.classifiers = nn.ModuleList(Predictor(channels, len(classes), 2, RARE) for _ in _OVERLAPS)
        self.regressors = nn.ModuleList(Predictor(channels, 4, 2) for _ in _OVERLAPS)
        self.eval()

    def hidden(self, levels: Sequence[Tensor]) -> list[Tensor]:
        return [self.towers[0](level) for level in levels]

    def guess(self, maps: DenseMaps, targets: Targets | None) -> tuple[Guesses, dict[str, Tensor]]:
        levels, hidden, anchors, inside = maps
        xyxy, scores = anchors[None], anchors.new_ones(())
        losses: dict[str, Tensor] = {}
        for step, (low, high) in enumerate(_OVERLAPS):
            own = [self.towers[step](level) for level in levels] if step else hidden
            logits, offsets = self.classifiers[step](own), self.regressors[step](own)
            if targets is not None:
                assignment = assign(xyxy, inside, targets, low=low, high=high, rescue=True)
                found = anchor_losses(xyxy, assignment, logits, offsets, targets, self.offset_weights, 1.0)
                losses = {name: losses.get(name, 0) + loss for name, loss in found.items()}
            xyxy, scores = (
                boxes.decode(offsets.detach(), xyxy, self.offset_weights),
                scores * logits.sigmoid(),
            )
        return Guesses(scores, xyxy), losses
