"""The parts of a detector that methods work on, and why a method cannot run without its part."""

from collections.abc import Callable, Iterable
from enum import StrEnum

from timm.models.resnet import BasicBlock, Bottleneck
from timm.models.swin_transformer import SwinTransformerBlock
from timm.models.vision_transformer import Block as TransformerBlock
from torch import nn

from ctaod_core.detectors.base import Detector
from ctaod_core.detectors.precision import is_batch_norm

RESNET_BLOCKS = Bottleneck, BasicBlock
TRANSFORMER_BLOCKS = SwinTransformerBlock, TransformerBlock


class Part(StrEnum):
    BLOCKS = "timm ResNet, Swin or ViT blocks"
    BATCH_NORMS = "batch norms"
    NORMS = "norm layers"
    LOSSES = "losses and object features"  # the one part that is not in the backbone

    def within(self, backbone: nn.Module) -> list[nn.Module]:
        return [module for module in backbone.modules() if self._is_one(module)]

    def _is_one(self, module: nn.Module) -> bool:
        if self is Part.BLOCKS:
            return isinstance(module, RESNET_BLOCKS + TRANSFORMER_BLOCKS)
        return is_batch_norm(module) or (
            self is Part.NORMS and isinstance(module, nn.LayerNorm | nn.GroupNorm)
        )


def parts_of(detector: Detector) -> frozenset[Part]:
    return frozenset(
        part
        for part in Part
        if (detector.shows_losses if part is Part.LOSSES else part.within(detector.backbone))
    )


def wrap(
    backbone: nn.Module, modules: Iterable[nn.Module], wrapper: Callable[[nn.Module], nn.Module]
) -> None:
    """Puts `wrapper(module)` in each module's place."""
    wrappers = {module: wrapper(module) for module in modules}
    for parent in set(backbone.modules()):
        for name, child in list(parent.named_children()):
            if child in wrappers:
                setattr(parent, name, wrappers[child])
