"""Normalization perturbation (Fan et al., arXiv 2211.04393): new styles, from noise on channel statistics."""

from functools import partial
from typing import Any

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from ctaod_core import seeded
from ctaod_core.data.records import DetectorOutput, FeatureMap
from ctaod_core.detectors.backbones import STAGE_STRIDES, StagedBackbone
from ctaod_core.errors import InputError
from ctaod_core.generalization.objective import Batch, Objective, Signals
from ctaod_core.generalization.objectives import OBJECTIVES
from ctaod_core.settings import Settings
from ctaod_core.training.settings import TrainingSettings

_CHANCES = seeded.salt("perturbed stages")
_NOISE = [seeded.salt(f"perturbation {stride}") for stride in STAGE_STRIDES]


class NormPerturbationSettings(Settings):
    noise: PositiveFloat = 0.75  # the deviation of both factors, whose mean is 1
    perturbed_share: float = Field(0.5, gt=0, le=1)  # of images, at each stage on its own
    perturbed_stages: int = Field(2, ge=1, le=4)


@OBJECTIVES.register("norm-perturbation")
class NormPerturbation(Objective):
    settings_type = NormPerturbationSettings

    def __init__(self, detector: Any, settings: NormPerturbationSettings, training: TrainingSettings) -> None:
        super().__init__(detector, settings, training)
        backbone = detector.backbone
        if not isinstance(backbone, StagedBackbone):
            raise InputError("norm-perturbation acts after the first stages, and a plain ViT has no stages")
        self._channels_last = backbone.channels_last_output
        self._batch: Batch | None = None  # only during the detector's own training pass
        for number in range(settings.perturbed_stages):
            backbone.stage(number).register_forward_hook(partial(self._after_stage, number))

    def before_forward(self, batch: Batch) -> None:
        self._batch = batch

    def revised(self, detector: Any, batch: Batch, output: DetectorOutput) -> tuple[DetectorOutput, Signals]:
        self._batch = None
        return output, {}

    def _after_stage(self, number: int, stage: nn.Module, inputs: Any, values: Tensor) -> Tensor:
        if self._batch is None:
            return values
        if self._channels_last:
            return self.perturbed(values.permute(0, 3, 1, 2), number, self._batch).permute(0, 2, 3, 1)
        return self.perturbed(values, number, self._batch)

    def perturbed(self, values: Tensor, stage: int, batch: Batch) -> Tensor:
        """a (x - u) + b u for a map (B, C, h, w), where u is each image's channel mean."""
        seeds, (_, channels, height, width) = batch.targets.seeds, values.shape
        chosen = seeded.uniform(seeds + _CHANCES, stage + 1)[:, stage:] < self.settings.perturbed_share
        noise = seeded.normal(seeds + _NOISE[stage], 2 * channels) * self.settings.noise * chosen
        of_spread, of_mean = (1 + noise).chunk(2, 1)
        means = FeatureMap(values, batch.images.mask(height, width, STAGE_STRIDES[stage])).pooled()
        shift, scale = (
            each.to(values.dtype)[..., None, None] for each in ((of_mean - of_spread) * means, of_spread)
        )
        return torch.addcmul(shift, scale, values)
