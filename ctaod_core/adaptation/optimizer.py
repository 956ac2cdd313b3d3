"""Momentum SGD with clipping. Its state is one buffer, and a bad gradient is dropped on the device."""

from collections.abc import Iterable

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from ctaod_core.settings import Settings

_REFERENCE_BATCH = 4


class OptimizerSettings(Settings):
    lr: PositiveFloat = 1e-3
    scale_lr: bool = False  # multiply by max(batch size // 4, 1)
    momentum: float = Field(0.9, ge=0, lt=1)
    weight_decay: float = Field(1e-4, ge=0)
    clip_norm: PositiveFloat | None = 1.0


class ClippedSgd(nn.Module):
    velocity: Tensor

    def __init__(
        self, parameters: Iterable[nn.Parameter], settings: OptimizerSettings, batch_size: int
    ) -> None:
        super().__init__()
        self._trained: list[Tensor] = list(parameters)
        self._settings = settings
        self._lr = settings.lr * (max(batch_size // _REFERENCE_BATCH, 1) if settings.scale_lr else 1)
        self.register_buffer("velocity", torch.zeros_like(_flat(self._trained)))

    def step(self, loss: Tensor) -> Tensor:
        """Returns whether the loss and its gradient were finite. If not, nothing has changed."""
        gradients = torch.autograd.grad(loss, self._trained, materialize_grads=True)
        settings = self._settings
        with torch.no_grad():
            gradient = _flat(gradients)
            norm = gradient.norm()
            if settings.clip_norm is not None:
                gradient *= (settings.clip_norm / (norm + 1e-6)).clamp(max=1)
            gradient.add_(_flat(self._trained), alpha=settings.weight_decay)
            finite = (norm + loss).isfinite()
            usable = finite & (loss > 0)
            self.velocity.copy_(
                torch.where(usable, gradient.add_(self.velocity, alpha=settings.momentum), self.velocity)
            )
            moves = (self.velocity * usable).split([parameter.numel() for parameter in self._trained])
            shaped = [move.view_as(parameter) for move, parameter in zip(moves, self._trained, strict=True)]
            torch._foreach_sub_(self._trained, shaped, alpha=self._lr)
        return finite


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
