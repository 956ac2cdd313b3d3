"""StableNet (Zhang et al., arXiv 2104.07876): one weight per image, which decorrelates image features."""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from ctaod_core.data.records import DetectorOutput
from ctaod_core.generalization.decorrelation import DecorrelationSettings, learn_weights, weight_signals
from ctaod_core.generalization.objective import Batch, Objective, Signals, Turn
from ctaod_core.generalization.objectives import OBJECTIVES
from ctaod_core.generalization.workers import own_rows, whole_batch
from ctaod_core.training.settings import TrainingSettings

_LEVEL = 2  # of the pyramid: coarse enough to be semantic, and of several cells in a small image


class StableNetSettings(DecorrelationSettings):
    # A detector's batch is too small for a covariance, so the latest images are weighed with it.
    memory: int = Field(128, ge=1, le=4096)


@OBJECTIVES.register("stablenet")
class StableNet(Objective):
    settings_type = StableNetSettings
    turn = Turn.WEIGHS_LOSSES
    saved: Tensor  # (batches, images, C), written in a ring

    def __init__(self, detector: Any, settings: StableNetSettings, training: TrainingSettings) -> None:
        super().__init__(detector, settings, training)
        batches = -(-settings.memory // training.batch_size)
        self.register_buffer(
            "saved", torch.zeros(batches, training.batch_size, detector.settings.pyramid_channels)
        )

    def gathers(self, share: int) -> bool:
        return True

    def revised(self, detector: Any, batch: Batch, output: DetectorOutput) -> tuple[DetectorOutput, Signals]:
        batches, images, _ = self.saved.shape
        with torch.no_grad(), torch.autocast(batch.step.device.type, enabled=False):
            place = (batch.step % batches)[None]
            self.saved.index_copy_(0, place, whole_batch(output.feature_maps[_LEVEL].pooled())[None])
            filled = torch.arange(batches * images, device=place.device) // images <= batch.step
            seed = whole_batch(batch.targets.seeds)[:1]
            learnt = learn_weights(
                self.saved.flatten(0, 1)[None], filled.float()[None, :, None], seed, self.settings
            )
            weights = learnt.values.view(batches, images).index_select(0, place)[0]
            weights = weights / weights.mean()
            signals = weight_signals(weights, torch.ones_like(weights), learnt)
        own = weights[own_rows(len(batch.targets.seeds))]
        return output._replace(
            region_losses={name: loss * own[:, None] for name, loss in output.region_losses.items()},
            image_losses={name: loss * own for name, loss in output.image_losses.items()},
        ), {f"image_{name}": value for name, value in signals.items()}
