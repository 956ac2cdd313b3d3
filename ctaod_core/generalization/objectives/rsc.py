"""Representation self-challenging (Huang et al., arXiv 2007.02454), on the RoI features."""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from ctaod_core import seeded
from ctaod_core.data.records import DetectorOutput, SecondStage
from ctaod_core.detectors.faster_rcnn import FasterRcnn
from ctaod_core.errors import InputError
from ctaod_core.generalization.objective import Batch, Objective, Signals
from ctaod_core.generalization.objectives import OBJECTIVES
from ctaod_core.settings import Settings
from ctaod_core.training.settings import TrainingSettings

_AXIS = seeded.salt("rsc")


class RscSettings(Settings):
    feature_share: float = Field(1 / 3, gt=0, lt=1)  # of a region's bins or channels, which are zeroed
    region_share: float = Field(1 / 3, gt=0, le=1)  # of an image's regions, which keep that mask


@OBJECTIVES.register("rsc")
class Rsc(Objective):
    settings_type = RscSettings

    def __init__(self, detector: Any, settings: RscSettings, training: TrainingSettings) -> None:
        super().__init__(detector, settings, training)
        if not isinstance(detector, FasterRcnn):
            raise InputError("rsc masks RoI features, and this detector has none")
        if not detector.predicts_once:
            raise InputError("rsc challenges a region's one prediction, and this detector makes several")

    def revised(
        self, detector: FasterRcnn, batch: Batch, output: DetectorOutput
    ) -> tuple[DetectorOutput, Signals]:
        assert output.second_stage is not None
        regions, grids = output.second_stage
        kept = self.kept(detector, output.second_stage, batch.targets.seeds)
        return output._replace(region_losses=detector.region_losses(SecondStage(regions, grids * kept))), {}

    def kept(self, detector: FasterRcnn, stage: SecondStage, seeds: Tensor) -> Tensor:
        """(B, R, G, G, C) bool: false on what the true class's logit depends on most."""
        grids, labels = stage.grids.detach().requires_grad_(), stage.regions.labels[..., None]
        logits = detector.region_logits(grids)
        (gradient,) = torch.autograd.grad(logits.gather(-1, labels).sum(), grids)
        with torch.no_grad():
            by_channel = gradient.mean((2, 3), keepdim=True)
            by_bin = (grids * by_channel).sum(-1).flatten(2)
            masked = torch.where(
                (seeded.uniform(seeds + _AXIS, 1) < 0.5)[..., None, None, None],
                _highest(by_bin, self.settings.feature_share).view(*grids.shape[:4], 1),
                _highest(by_channel, self.settings.feature_share),
            )
            challenged = detector.region_logits(grids * ~masked)
            fall = (detector.probabilities(logits) - detector.probabilities(challenged)).gather(-1, labels)
            fall = torch.where(stage.regions.shares > 0, fall[..., 0], -torch.inf)
            return ~(masked & _highest(fall, self.settings.region_share)[..., None, None, None])


def _highest(scores: Tensor, share: float) -> Tensor:
    top = scores.topk(max(round(share * scores.shape[-1]), 1)).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, top, True)
