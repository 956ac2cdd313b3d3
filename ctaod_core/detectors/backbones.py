"""timm backbones with four stages, and the feature pyramid over them."""

from collections.abc import Sequence
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from ctaod_core.errors import InputError
from ctaod_core.hub import hub_folder

STAGE_STRIDES = (4, 8, 16, 32)
PYRAMID_STRIDES = (*STAGE_STRIDES, 64)

# Short names for timm models. The `mini` ones train from scratch on a CPU in a minute or two.
BACKBONES: dict[str, tuple[str, dict[str, Any]]] = {
    "resnet18": ("resnet18.a1_in1k", {}),
    "resnet50": ("resnet50.a1_in1k", {}),
    "swin-t": ("swin_tiny_patch4_window7_224.ms_in1k", {}),
    "resnet-mini": ("resnet18", {"layers": (1, 1, 1, 1), "channels": (32, 48, 64, 96), "stem_width": 16}),
    "swin-mini": (
        "swin_tiny_patch4_window7_224",
        {
            "embed_dim": 32,
            "depths": (2, 2, 2, 2),
            "num_heads": (1, 2, 4, 8),
            "window_size": 4,
            "mlp_ratio": 2,
        },
    ),
}


def timm_model(name: str) -> tuple[str, dict[str, Any]]:
    """The timm name and options behind a short name; any other name is timm's own."""
    model, options = BACKBONES.get(name, (name, {}))
    if not timm.is_model(model):
        raise InputError(
            f"unknown backbone '{name}'; choose from {', '.join(BACKBONES)}, or name a timm model"
        )
    return model, options


def pretrained_file(name: str) -> str:
    """The backbone's ImageNet weights, downloaded if need be."""
    model, options = timm_model(name)
    try:
        repository = None if options else getattr(timm.get_pretrained_cfg(model), "hf_hub_id", None)
    except RuntimeError as error:
        raise InputError(f"backbone '{name}': {error}") from error
    if not repository:
        raise InputError(f"backbone '{name}' has no ImageNet weights; set pretrained=false")
    return str(hub_folder(f"timm/{model}" if repository == "timm/" else repository) / "model.safetensors")


class Backbone(nn.Module):
    def __init__(self, name: str, *, pretrained: bool) -> None:
        super().__init__()
        model, options = timm_model(name)
        self.channels_last_output = model.startswith("swin_")
        if self.channels_last_output:
            # Any input size, shifted windows in the last stage too, and no randomness.
            options = {**options, "strict_img_size": False, "always_partition": True, "drop_path_rate": 0.0}
        if pretrained:
            options = {**options, "pretrained_cfg_overlay": {"file": pretrained_file(name)}}
        try:
            body: Any = timm.create_model(
                model, pretrained=pretrained, features_only=True, out_indices=(-4, -3, -2, -1), **options
            )
        except (RuntimeError, IndexError, AssertionError) as error:
            raise InputError(f"backbone '{name}' gives no four feature maps: {error}") from error
        self.body: Any = body
        if tuple(body.feature_info.reduction()) != STAGE_STRIDES:
            raise InputError(f"backbone '{name}' has no stages of strides {STAGE_STRIDES}")
        self.channels: list[int] = body.feature_info.channels()
        # A Transformer's residual stream grows with depth, so each of its outputs is normalised.
        self.norms = nn.ModuleList(
            nn.LayerNorm(width) for width in self.channels if self.channels_last_output
        )

    def forward(self, pixels: Tensor) -> list[Tensor]:
        stages: list[Tensor] = self.body(pixels)
        if self.channels_last_output:
            return [norm(stage).permute(0, 3, 1, 2) for norm, stage in zip(self.norms, stages, strict=True)]
        return stages

    def freeze_stages(self, count: int) -> None:
        """Counted as in detectron2: 1 freezes the stem, 2 the first stage too, and so on up to 4."""
        if count == 0:
            return
        first_trained = self.body.feature_info.module_name()[count - 1]
        for name, child in self.body.named_children():
            if name in (first_trained, first_trained.replace(".", "_")):
                return
            child.requires_grad_(False)
        raise InputError("this backbone's stages cannot be frozen one by one; set frozen_stages=0")


def conv_block(in_channels: int, out_channels: int, kernel: int, *, norm: bool) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel, padding=kernel // 2, bias=not norm)
    nn.init.kaiming_uniform_(conv.weight, a=1)
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels)) if norm else nn.Sequential(conv)


class FeaturePyramid(nn.Module):
    """P2 to P6 (Lin et al., arXiv 1612.03144)."""

    def __init__(self, in_channels: Sequence[int], channels: int, *, norm: bool) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(conv_block(width, channels, 1, norm=norm) for width in in_channels)
        self.output = nn.ModuleList(conv_block(channels, channels, 3, norm=norm) for _ in in_channels)

    def forward(self, stages: list[Tensor]) -> list[Tensor]:
        merged = [self.lateral[-1](stages[-1])]
        for level in reversed(range(len(stages) - 1)):
            # Autocast on CUDA would upsample in fp32 and so widen every map below.
            with torch.autocast(stages[0].device.type, enabled=False):
                coarser = functional.interpolate(merged[0], scale_factor=2.0)
            merged.insert(0, self.lateral[level](stages[level]) + coarser)
        levels = [output(level) for output, level in zip(self.output, merged, strict=True)]
        return [*levels, levels[-1][:, :, ::2, ::2]]
