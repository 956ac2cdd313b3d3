"""A backward pass through only those regions that a loss has used: a few dozen of a thousand."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ctaod_core.detectors.boxes import pick

# From feature maps and boxes (B, R, 4) to (B, R, D), each region on its own and with no trained weights.
RegionFeatures = Callable[[Sequence[Tensor], Tensor], Tensor]


def with_sparse_backward(features_of: RegionFeatures, levels: Sequence[Tensor], xyxy: Tensor) -> Tensor:
    # How many regions were used is a shape that a GPU would have to wait for, and a graph cannot hold.
    if xyxy.is_cuda or torch.compiler.is_compiling():
        return features_of(levels, xyxy)
    features: Tensor = _Recomputed.apply(features_of, xyxy, *levels)
    return features


class _Recomputed(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx: Any, features_of: RegionFeatures, xyxy: Tensor, *levels: Tensor) -> Tensor:
        ctx.features_of = features_of
        ctx.save_for_backward(xyxy, *levels)
        return features_of(levels, xyxy)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        xyxy, *levels = ctx.saved_tensors
        used = gradient.ne(0).any(-1).int()  # (B, R)
        if not (most := int(used.sum(1).max())):
            return (None,) * (2 + len(levels))
        chosen = used.topk(most).indices
        with torch.enable_grad():
            levels = [level.detach().requires_grad_() for level in levels]
            features = ctx.features_of(levels, pick(xyxy, chosen))
        return None, None, *torch.autograd.grad(features, levels, pick(gradient, chosen))
