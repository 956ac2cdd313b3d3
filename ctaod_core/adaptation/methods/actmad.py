"""ActMAD (Mirza et al., arXiv 2211.12870): the whole backbone learns to give the source's activations."""

from typing import Any

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ctaod_core.adaptation.activations import ACTIVATIONS, ActivationSettings, ActivationStatistics, tap_norms
from ctaod_core.adaptation.method import Context, Method, Step
from ctaod_core.adaptation.methods import METHODS
from ctaod_core.adaptation.optimizer import ClippedSgd, OptimizerSettings
from ctaod_core.adaptation.parts import Part
from ctaod_core.adaptation.trainable import unfrozen
from ctaod_core.data.records import Detections, Images
from ctaod_core.errors import InputError


class ActMadSettings(OptimizerSettings, ActivationSettings):
    lr: PositiveFloat = 1e-5


@METHODS.register("actmad")
class ActMad(Method):
    settings_type = ActMadSettings
    statistics_kind = ACTIVATIONS

    @classmethod
    def needed_part(cls, settings: Any) -> Part:
        return Part.BLOCKS

    def reads_backbone_layers(self) -> bool:
        return True

    def build_state(self, context: Context) -> nn.Module:
        source, device = context.statistics, context.runtime.device
        if not isinstance(source, ActivationStatistics):
            raise InputError("ActMAD needs the source's activations; see collect_activations")
        self._known = [moments[0, ..., :1].isfinite().to(device) for moments in source.moments]  # (h, w, 1)
        self._source = [moments.nan_to_num().to(device) for moments in source.moments]
        self.trained = unfrozen(self.detector.backbone)
        self._taps, layers = tap_norms(self.detector.backbone, self.settings, source.grid, self._layer_loss)
        # The loss ends in the backbone, so the heads need no graph.
        self.detector.backbone.register_forward_hook(
            lambda module, inputs, maps: tree_map_only(Tensor, lambda each: each.detach(), maps)
        )
        if layers != len(source.moments):
            raise InputError("these activations were collected with another detector or other `layers`")
        self.optimizer = ClippedSgd(self.trained.parameters(), self.settings, context.batch_size)
        self._measure = self.accelerated(
            self._plain_measure,
            lambda seen: seen[1],
            lambda seen: self.optimizer.step(seen[1]),
            list(self.trained),
        )
        return nn.ModuleDict({"trained": self.trained, "optimizer": self.optimizer})

    @torch.enable_grad()
    def step(self, images: Images) -> Step:
        (detections, loss), learn = self._measure(images)
        return Step(detections, True, {"activation_loss": loss.detach(), "non_finite": ~learn()})

    def _plain_measure(self, images: Images) -> tuple[Detections, Tensor]:
        with self._taps.listening(images) as losses:
            return self._detect(images), torch.stack(losses[: len(self._source)]).sum()

    def _layer_loss(self, layer: int, values: Tensor, inside: Tensor) -> Tensor:
        """The mean L1 distance of means, plus that of variances where at least two images give one."""
        count = inside.sum(0)
        mean = (values * (inside / count.clamp(min=1))).sum(0)
        variance = ((values - mean).square() * (inside / (count - 1).clamp(min=1))).sum(0)
        loss = mean.new_zeros(())
        for own, source, least in zip((mean, variance), self._source[layer], (1, 2), strict=True):
            usable = self._known[layer] & (count >= least)
            loss = loss + ((own - source).abs().mean(-1, keepdim=True) * usable).sum() / usable.sum().clamp(
                min=1
            )
        return loss
