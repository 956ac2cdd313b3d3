"""Making a frozen detector fast: folded norms, channels-last, and weights stored in the compute type."""

import copy
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights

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


def fold_norms(model: nn.Module) -> None:
    """Merge each batch norm into the convolution that is registered just before it."""
    for parent in list(model.modules()):
        children: list[tuple[str, Any]] = list(parent.named_children())
        for (_, conv), (name, norm) in pairwise(children):
            # transformers' frozen norm is no BatchNorm2d and has no `eps`. timm's norm-and-activation
            # layers are one, but do more than a convolution can absorb.
            is_norm = type(norm) is nn.BatchNorm2d or type(norm).__name__.endswith("FrozenBatchNorm2d")
            if is_norm and type(conv) is nn.Conv2d:
                statistics = norm.running_mean, norm.running_var, getattr(norm, "eps", 1e-5)
                conv.weight, conv.bias = fuse_conv_bn_weights(
                    conv.weight, conv.bias, *statistics, norm.weight, norm.bias
                )
                setattr(parent, name, nn.Identity())


def frozen_copy(detector: Detector, runtime: Runtime) -> Detector:
    """A copy for inference and adaptation, to be run under `runtime.autocast()`."""
    frozen = copy.deepcopy(detector).eval()
    fold_norms(frozen)
    frozen.requires_grad_(False)
    for module in frozen.modules():
        # Autocast would otherwise convert every frozen weight again on every batch.
        if isinstance(module, nn.Conv2d | nn.Linear) and not isinstance(module, Float32Linear):
            module.to(runtime.dtype)
    return frozen.to(runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
