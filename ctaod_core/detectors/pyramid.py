"""The feature pyramid (Lin et al., arXiv 1612.03144)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ctaod_core.detectors.backbones import STAGE_STRIDES, Backbone


def conv_block(in_channels: int, out_channels: int, kernel: int, *, norm: bool) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel, padding=kernel // 2, bias=not norm)
    nn.init.kaiming_uniform_(conv.weight, a=1)
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels)) if norm else nn.Sequential(conv)


def _lateral(in_channels: int, channels: int, enlargement: int, *, norm: bool) -> nn.Sequential:
    """A map that is coarser than its level is unpacked, each cell into several."""
    block = conv_block(in_channels, channels * enlargement**2, 1, norm=norm)
    return block.append(nn.PixelShuffle(enlargement)) if enlargement > 1 else block


class FeaturePyramid(nn.Module):
    """P2 to P5, or with `first` from a later stage on."""

    def __init__(self, backbone: Backbone, channels: int, *, first: int = 0, norm: bool = False) -> None:
        super().__init__()
        backbone.freeze_outputs(first)
        stages = list(zip(backbone.channels, backbone.strides, STAGE_STRIDES, strict=True))[first:]
        self.lateral = nn.ModuleList(
            _lateral(width, channels, stride // wanted, norm=norm) for width, stride, wanted in stages
        )
        self.output = nn.ModuleList(conv_block(channels, channels, 3, norm=norm) for _ in stages)

    def forward(self, stages: list[Tensor]) -> list[Tensor]:
        stages = stages[-len(self.lateral) :]
        merged = [self.lateral[-1](stages[-1])]
        for level in reversed(range(len(stages) - 1)):
            # Autocast on CUDA would upsample in fp32 and so widen every map below.
            with torch.autocast(stages[0].device.type, enabled=False):
                coarser = functional.interpolate(merged[0], scale_factor=2.0)
            merged.insert(0, self.lateral[level](stages[level]) + coarser)
        return [output(level) for output, level in zip(self.output, merged, strict=True)]
