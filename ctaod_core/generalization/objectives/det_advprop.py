"""Det-AdvProp (Chen et al., arXiv 2103.13886): adversarial images, with their own norm statistics.

Our batch norms are frozen. So before each, such an image moves from its own moments to the clean one's.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from ctaod_core.data.records import DetectorOutput, FeatureMap, Images
from ctaod_core.generalization.objective import Batch, Objective, Signals, Turn
from ctaod_core.generalization.objectives import OBJECTIVES
from ctaod_core.settings import Settings
from ctaod_core.training.settings import TrainingSettings

_LEAST_VARIANCE = 1e-4


class DetAdvPropSettings(Settings):
    attack_levels: float = Field(2, gt=0, le=255)  # how far each pixel moves, of 255


@OBJECTIVES.register("det-advprop")
class DetAdvProp(Objective):
    settings_type = DetAdvPropSettings
    turn = Turn.ADDS_LOSSES

    def __init__(self, detector: Any, settings: DetAdvPropSettings, training: TrainingSettings) -> None:
        super().__init__(detector, settings, training)
        self._images: Images | None = None  # only during a step
        self._clean: dict[int, tuple[Tensor, Tensor]] = {}
        for number, norm in enumerate(detector.backbone.modules()):
            if isinstance(norm, nn.BatchNorm2d):
                norm.register_forward_pre_hook(partial(self._before_norm, number))

    def before_forward(self, batch: Batch) -> None:
        self._images, self._clean = batch.images, {}

    def revised(self, detector: Any, batch: Batch, output: DetectorOutput) -> tuple[DetectorOutput, Signals]:
        attacked = batch.images._replace(pixels=self.adversarial(detector, batch))
        loss = _total(detector(attacked, batch.targets).losses_of_images())
        self._images, self._clean = None, {}
        return output._replace(image_losses={**output.image_losses, "adversarial": loss}), {}

    def adversarial(self, detector: Any, batch: Batch) -> Tensor:
        """One step up the class loss or up the box loss: for each image, whichever raises their sum more."""
        pixels = batch.images.pixels.float().requires_grad_()
        losses = detector(batch.images._replace(pixels=pixels), batch.targets).losses_of_images()
        attacks, harm = [], []
        for of_boxes in (False, True):
            loss = _total({name: each for name, each in losses.items() if ("box" in name) == of_boxes})
            (gradient,) = torch.autograd.grad(loss.sum(), pixels, retain_graph=not of_boxes)
            with torch.no_grad():
                attacks.append((pixels + self.settings.attack_levels * gradient.sign()).clamp(0, 255))
                harm.append(
                    _total(
                        detector(batch.images._replace(pixels=attacks[-1]), batch.targets).losses_of_images()
                    )
                )
        return torch.where((harm[0] >= harm[1])[:, None, None, None], attacks[0], attacks[1])

    def _before_norm(self, number: int, norm: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        (values,), images = inputs, self._images
        if images is None:
            return values
        height, width = values.shape[2:]
        mask = images.mask(height, width, images.pixels.shape[2] // height)
        # A step's first pass is the clean one.
        with torch.set_grad_enabled(torch.is_grad_enabled() and number in self._clean):
            mean = FeatureMap(values, mask).pooled()[..., None, None]
            centred = values - mean.to(values.dtype)
            spread = (FeatureMap(centred.square(), mask).pooled() + _LEAST_VARIANCE).sqrt()[..., None, None]
        if number not in self._clean:
            self._clean[number] = mean, spread
            return values
        clean_mean, clean_spread = self._clean[number]
        return torch.addcmul(clean_mean.to(values.dtype), centred, (clean_spread / spread).to(values.dtype))


def _total(losses: Mapping[str, Tensor]) -> Tensor:
    return torch.stack([*losses.values()]).sum(0)
