"""timm backbones that give four feature maps."""

from abc import ABC, abstractmethod
from typing import Any, cast

import timm
from torch import Tensor, nn
from torch.nn import functional

from ctaod_core.errors import InputError
from ctaod_core.hub import hub_folder

STAGE_STRIDES = (4, 8, 16, 32)
PYRAMID_STRIDES = (*STAGE_STRIDES, 64)
_VIT_STRIDE = 16

# Short names for timm models. The `mini` ones train from scratch on a CPU in a minute or two.
BACKBONES: dict[str, tuple[str, dict[str, Any]]] = {
    "resnet18": ("resnet18.a1_in1k", {}),
    "resnet50": ("resnet50.a1_in1k", {}),
    "swin-t": ("swin_tiny_patch4_window7_224.ms_in1k", {}),
    "dinov2-s": ("vit_small_patch14_dinov2.lvd142m", {}),
    "dinov2-b": ("vit_base_patch14_dinov2.lvd142m", {}),
    "dinov2-l": ("vit_large_patch14_dinov2.lvd142m", {}),
    "resnet-mini": ("resnet18", {"layers": (1, 1, 1, 1), "channels": (32, 48, 64, 96)}),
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
    "vit-mini": ("vit_small_patch14_dinov2", {"embed_dim": 48, "depth": 4, "num_heads": 2, "img_size": 112}),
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
    """The backbone's pretrained weights, downloaded if need be."""
    model, options = timm_model(name)
    try:
        repository = None if options else getattr(timm.get_pretrained_cfg(model), "hf_hub_id", None)
    except RuntimeError as error:
        raise InputError(f"backbone '{name}': {error}") from error
    if not repository:
        raise InputError(f"backbone '{name}' has no pretrained weights; set pretrained=false")
    return str(hub_folder(f"timm/{model}" if repository == "timm/" else repository) / "model.safetensors")


class Backbone(nn.Module, ABC):
    """Maps normalised pixels to four feature maps."""

    body: Any
    channels: list[int]
    strides: tuple[int, ...]

    @abstractmethod
    def before_stage(self, stage: int) -> list[nn.Module | nn.Parameter]:
        """The stem, and the stages before this one, counted from 0."""

    def stem_channels(self) -> int:
        """Of a map of stride 2 that `forward` may be given, to add to the stem's output."""
        if not (hasattr(self.body, "maxpool") and hasattr(self.body, "bn1")):
            raise InputError("this detector adds a map to a ResNet's stem, and this backbone has none")
        return int(self.body.bn1.num_features)

    def freeze_outputs(self, count: int) -> None:
        """For a pyramid that does not read the first maps: DDP waits for the gradient of all that trains."""

    def freeze_stages(self, count: int) -> None:
        """Counted as in detectron2: 1 freezes the stem, 2 the first stage too, and 5 everything."""
        if count > len(STAGE_STRIDES):
            self.body.requires_grad_(False)
        elif count:
            for part in self.before_stage(count - 1):
                part.requires_grad_(False)


class StagedBackbone(Backbone):
    strides = STAGE_STRIDES

    def __init__(self, name: str, model: str, options: dict[str, Any]) -> None:
        super().__init__()
        self.channels_last_output = model.startswith("swin_")
        if self.channels_last_output:
            # Any input size, shifted windows in the last stage too, and no randomness.
            options = {**options, "strict_img_size": False, "always_partition": True, "drop_path_rate": 0.0}
        try:
            self.body = timm.create_model(model, features_only=True, out_indices=(-4, -3, -2, -1), **options)
        except (RuntimeError, IndexError, AssertionError) as error:
            raise InputError(f"backbone '{name}' gives no four feature maps: {error}") from error
        if tuple(self.body.feature_info.reduction()) != STAGE_STRIDES:
            raise InputError(f"backbone '{name}' has no stages of strides {STAGE_STRIDES}")
        self.channels = self.body.feature_info.channels()
        # A Transformer's residual stream grows with depth, so each of its outputs is normalised.
        self.norms = nn.ModuleList(
            nn.LayerNorm(width) for width in self.channels if self.channels_last_output
        )

    def forward(self, pixels: Tensor, beside_stem: Tensor | None = None) -> list[Tensor]:
        stages: list[Tensor] = self.body(pixels) if beside_stem is None else self._with(pixels, beside_stem)
        if self.channels_last_output:
            return [norm(stage).permute(0, 3, 1, 2) for norm, stage in zip(self.norms, stages, strict=True)]
        return stages

    def _with(self, values: Tensor, beside_stem: Tensor) -> list[Tensor]:
        stages = []
        for name, layer in self.body.items():
            values = layer(values + beside_stem if name == "maxpool" else values)
            if name in self.body.return_layers:
                stages.append(values)
        return stages

    def freeze_outputs(self, count: int) -> None:
        self.norms[:count].requires_grad_(False)

    def stage(self, number: int) -> nn.Module:
        name, children = self.body.feature_info.module_name()[number], dict(self.body.named_children())
        if (stage := children.get(name.replace(".", "_"))) is None:
            raise InputError("this backbone's stages cannot be frozen or perturbed one by one")
        return cast(nn.Module, stage)

    def before_stage(self, stage: int) -> list[nn.Module | nn.Parameter]:
        children = list(self.body.children())
        return children[: children.index(self.stage(stage))]


class VitBackbone(Backbone):
    """A plain Vision Transformer, read after each quarter of its blocks.

    Images are scaled so that a patch covers 16 of their pixels; DINOv2's patches have 14.
    """

    strides = (_VIT_STRIDE, _VIT_STRIDE, _VIT_STRIDE, 2 * _VIT_STRIDE)

    def __init__(self, model: str, options: dict[str, Any]) -> None:
        super().__init__()
        self.body = timm.create_model(model, num_classes=0, dynamic_img_size=True, **options)
        self.body.attn_pool = self.body.fc_norm = None  # only the classifier reads these
        self.channels = [self.body.embed_dim] * 4
        self._ends = [len(self.body.blocks) * quarter // 4 for quarter in range(5)]

    def forward(self, pixels: Tensor) -> list[Tensor]:
        patch = self.body.patch_embed.patch_size[0]
        if patch != _VIT_STRIDE:
            size = [side // _VIT_STRIDE * patch for side in pixels.shape[2:]]
            pixels = functional.interpolate(pixels, size, mode="bilinear")
        *finer, last = self.body.forward_intermediates(
            pixels, [end - 1 for end in self._ends[1:]], norm=True, intermediates_only=True
        )
        return [*finer, functional.avg_pool2d(last, 2)]

    def before_stage(self, stage: int) -> list[nn.Module | nn.Parameter]:
        return [
            *self.body.parameters(recurse=False),
            self.body.patch_embed,
            *self.body.blocks[: self._ends[stage]],
        ]


def build_backbone(name: str, *, pretrained: bool) -> Backbone:
    model, options = timm_model(name)
    if pretrained:
        options = {**options, "pretrained": True, "pretrained_cfg_overlay": {"file": pretrained_file(name)}}
    is_vit = timm.models.is_model_in_modules(model, ["vision_transformer"])
    return VitBackbone(model, options) if is_vit else StagedBackbone(name, model, options)
