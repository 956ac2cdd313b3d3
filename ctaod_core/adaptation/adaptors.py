"""What to update: a low-rank branch beside each block of the frozen backbone (section 3.2)."""

import math
from typing import Any, Literal

import torch
from pydantic import Field
from timm.models.resnet import Bottleneck
from torch import Tensor, nn
from torch.nn import functional

from ctaod_core.adaptation.parts import RESNET_BLOCKS, Part
from ctaod_core.errors import InputError
from ctaod_core.settings import Settings


class AdaptorSettings(Settings):
    r: int = Field(32, ge=1)  # the hidden width is the input's over r, and at least 1
    resnet_adaptor: Literal["last-conv", "block"] = "last-conv"  # what the branch runs beside
    adaptor_norm: bool = True  # Transformer adaptors have their own LayerNorm


class Adaptor(nn.Module):
    """Down, ReLU, up, on the last axis. It starts at exactly zero."""

    def __init__(
        self, inputs: int, outputs: int, r: int, generator: torch.Generator, *, norm: bool = False
    ) -> None:
        super().__init__()
        hidden = max(inputs // r, 1)
        self.norm = nn.LayerNorm(inputs) if norm else nn.Identity()
        bound = 1 / math.sqrt(inputs)  # Kaiming-uniform with a = sqrt(5)
        self.down_weight = nn.Parameter(
            torch.empty(hidden, inputs).uniform_(-bound, bound, generator=generator)
        )
        self.down_bias = nn.Parameter(torch.zeros(hidden))
        self.up_weight = nn.Parameter(torch.zeros(outputs, hidden))
        self.up_bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, tokens: Tensor) -> Tensor:
        return functional.linear(self._hidden(tokens), self.up_weight, self.up_bias)

    def add_to(self, target: Tensor, tokens: Tensor) -> None:
        """`target += self(tokens)` in one pass over the wide tensor, where that takes three."""
        hidden = functional.pad(self._hidden(tokens), (0, 1), value=1).flatten(0, -2).to(target.dtype)
        weight = torch.cat([self.up_weight.T, self.up_bias[None]]).to(target.dtype)
        target.view(-1, target.shape[-1]).addmm_(hidden, weight)

    def _hidden(self, tokens: Tensor) -> Tensor:
        return functional.relu(functional.linear(self.norm(tokens), self.down_weight, self.down_bias))


class _BesideTokens(nn.Module):
    def __init__(self, frozen: nn.Module, adaptor: Adaptor) -> None:
        super().__init__()
        self.frozen, self.adaptor = frozen, adaptor

    def forward(self, tokens: Tensor) -> Tensor:
        return self.frozen(tokens) + self.adaptor(tokens)


class _BesideMaps(nn.Module):
    """On channels-last maps a 1x1 convolution is a linear layer, which is faster at these widths."""

    def __init__(self, frozen: nn.Module, adaptor: Adaptor, stride: int = 1) -> None:
        super().__init__()
        self.frozen, self.adaptor, self.stride = frozen, adaptor, stride

    def forward(self, maps: Tensor) -> Tensor:
        cells = maps if self.stride == 1 else maps[:, :, :: self.stride, :: self.stride]
        output: Tensor = self.frozen(maps)
        output = output.to(memory_format=torch.channels_last, copy=output is maps)
        self.adaptor.add_to(output.permute(0, 2, 3, 1), cells.permute(0, 2, 3, 1))
        return output


def attach_adaptors(backbone: nn.Module, settings: AdaptorSettings, seed: int) -> nn.ModuleList:
    """Rewires `backbone` in place, and returns the new modules."""
    generator = torch.Generator().manual_seed(seed)
    adaptors = nn.ModuleList()
    for block in Part.BLOCKS.within(backbone):
        attach = _attach_to_resnet if isinstance(block, RESNET_BLOCKS) else _attach_to_transformer
        adaptors.append(attach(block, settings, generator))
    if not adaptors:
        raise InputError(f"this backbone has no {Part.BLOCKS} to put adaptors on")
    return adaptors.to(next(backbone.parameters()).device)


def _attach_to_resnet(block: Any, settings: AdaptorSettings, generator: torch.Generator) -> Adaptor:
    last = 3 if isinstance(block, Bottleneck) else 2
    conv, norm = getattr(block, f"conv{last}"), getattr(block, f"bn{last}")
    if settings.resnet_adaptor == "block":
        adaptor = Adaptor(block.conv1.in_channels, conv.out_channels, settings.r, generator)
        block.downsample = _BesideMaps(block.downsample or nn.Identity(), adaptor, block.stride)
    else:
        adaptor = Adaptor(conv.in_channels, conv.out_channels, settings.r, generator)
        setattr(block, f"conv{last}", _BesideMaps(nn.Sequential(conv, norm), adaptor))
        setattr(block, f"bn{last}", nn.Identity())
    return adaptor


def _attach_to_transformer(block: Any, settings: AdaptorSettings, generator: torch.Generator) -> Adaptor:
    width = block.mlp.fc1.in_features
    adaptor = Adaptor(width, width, settings.r, generator, norm=settings.adaptor_norm)
    block.mlp = _BesideTokens(nn.Sequential(block.norm2, block.mlp), adaptor)
    block.norm2 = nn.Identity()
    return adaptor
