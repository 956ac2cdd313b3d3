"""Making a frozen detector fast: folded norms, channels-last, and weights stored in the compute type."""

import copy
from collections.abc import Container
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.utils._pytree import tree_leaves

from ctaod_core.detectors.base import Detector
from ctaod_core.runtime import Runtime


class Float32Linear(nn.Linear):
    """Exempt from autocast. bf16 has 8 bits of mantissa: too few for box coordinates and for ranking."""

    @classmethod
    def sharing(cls, linear: nn.Linear) -> "Float32Linear":
        exact = cls(linear.in_features, linear.out_features, device="meta")
        exact.weight, exact.bias = linear.weight, linear.bias
        return exact

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return functional.linear(input.float(), self.weight, self.bias)


class FoldedNorm(nn.Identity):
    """Marks where a batch norm was."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels


def is_batch_norm(module: nn.Module) -> bool:
    """transformers' frozen norm is no BatchNorm2d, and has no `eps`."""
    return isinstance(module, nn.BatchNorm2d) or type(module).__name__.endswith("FrozenBatchNorm2d")


def fold_norms(model: nn.Module, spared: Container[nn.Module] = ()) -> None:
    """Merge each batch norm into the convolution that is registered just before it."""
    for parent in list(model.modules()):
        children: list[tuple[str, Any]] = list(parent.named_children())
        for (_, conv), (name, norm) in pairwise(children):
            # timm's norm-and-activation layers do more than a convolution can absorb.
            if (
                is_batch_norm(norm)
                and not hasattr(norm, "act")
                and type(conv) is nn.Conv2d
                and norm not in spared
            ):
                statistics = norm.running_mean, norm.running_var, getattr(norm, "eps", 1e-5)
                conv.weight, conv.bias = fuse_conv_bn_weights(
                    conv.weight, conv.bias, *statistics, norm.weight, norm.bias
                )
                setattr(parent, name, FoldedNorm(conv.out_channels))


@torch.no_grad()
def can_fold(backbone: nn.Module) -> bool:
    """Whether folding keeps its feature maps. A user's own may register its layers in any order."""
    pixels = torch.randn(1, 3, 128, 128, generator=torch.Generator().manual_seed(0))
    pixels, folded = pixels.to(next(backbone.parameters()).device), copy.deepcopy(backbone)
    try:
        fold_norms(folded)
        pairs = zip(tree_leaves(folded(pixels)), tree_leaves(backbone(pixels)), strict=True)
    except RuntimeError:  # their widths differ
        return False
    return all((ours - theirs).norm() <= 0.01 * theirs.norm() for ours, theirs in pairs)


def _with_plain_norms(model: nn.Module) -> set[nn.Module]:
    """Replaces frozen batch norms, whose scales are no parameters, and returns all the model's modules."""
    for parent in list(model.modules()):
        children: list[tuple[str, Any]] = list(parent.named_children())
        for name, norm in children:
            if is_batch_norm(norm) and not isinstance(norm, nn.BatchNorm2d):
                plain = nn.BatchNorm2d(len(norm.weight), getattr(norm, "eps", 1e-5)).eval()
                plain.load_state_dict(norm.state_dict(), strict=False)
                setattr(parent, name, plain)
    return set(model.modules())


def frozen_copy(detector: Detector, runtime: Runtime, *, backbone_as_trained: bool = False) -> Detector:
    """A copy for inference and adaptation, to be run under `runtime.autocast()`.

    `backbone_as_trained` keeps the backbone's norms and its fp32 weights, for methods that change them.
    """
    frozen = copy.deepcopy(detector).eval()
    spared = _with_plain_norms(frozen.backbone) if backbone_as_trained else set()
    if frozen.folds_norms:
        fold_norms(frozen.optimised_part, spared)
    frozen.requires_grad_(False)
    for module in set(frozen.optimised_part.modules()) - spared:
        # Autocast would otherwise convert every frozen weight again on every batch.
        if isinstance(module, nn.Conv2d | nn.Linear) and not isinstance(module, Float32Linear):
            module.to(runtime.dtype)
    return frozen.to(runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
