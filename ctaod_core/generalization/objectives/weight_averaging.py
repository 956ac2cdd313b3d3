"""The mean of the weights over the later steps, as in SWAD (Cha et al., arXiv 2102.08604).

Norm statistics are frozen in training, so the mean needs none of its own.
"""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from ctaod_core.detectors.base import Detector
from ctaod_core.generalization.objective import Objective
from ctaod_core.generalization.objectives import OBJECTIVES
from ctaod_core.settings import Settings
from ctaod_core.training.settings import TrainingSettings


class WeightAveragingSettings(Settings):
    average_from: float = Field(0.5, ge=0, lt=1)  # a share of the steps


@OBJECTIVES.register("weight-averaging")
class WeightAveraging(Objective):
    settings_type = WeightAveragingSettings

    def __init__(self, detector: Any, settings: WeightAveragingSettings, training: TrainingSettings) -> None:
        super().__init__(detector, settings, training)
        self._skipped = int(settings.average_from * training.steps)
        self._names = [name for name, weight in detector.named_parameters() if weight.requires_grad]
        for number, name in enumerate(self._names):
            self.register_buffer(f"mean{number}", torch.zeros_like(detector.get_parameter(name)))

    @torch.no_grad()
    def after_step(self, detector: Detector, done: int) -> None:
        if done > self._skipped:
            weights: list[Tensor] = [weight for weight in detector.parameters() if weight.requires_grad]
            torch._foreach_lerp_(list(self.buffers()), weights, 1 / (done - self._skipped))

    def exported(self, weights: dict[str, Tensor], done: int) -> dict[str, Tensor]:
        return (
            weights | dict(zip(self._names, self.buffers(), strict=True)) if done > self._skipped else weights
        )
