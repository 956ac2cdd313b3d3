"""What the importers of other libraries' Faster R-CNN checkpoints share."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ctaod_core.detectors.faster_rcnn import FasterRcnnSettings
from ctaod_core.detectors.roi_align import GRID
from ctaod_core.errors import InputError

# By whether the blocks are bottlenecks, and how many the third stage has.
_RESNETS = {
    (False, 2): "resnet18",
    (False, 6): "resnet34",
    (True, 6): "resnet50",
    (True, 23): "resnet101",
    (True, 36): "resnet152",
}


def renamed(state: Mapping[str, Tensor], renames: Sequence[tuple[str, Any]]) -> dict[str, Tensor]:
    """`renames` holds the arguments of `re.sub`, applied in order."""
    weights = {}
    for key, tensor in state.items():
        name = str(key).removeprefix("module.")
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor
    return weights


def settings_of(weights: Mapping[str, Tensor], **known: Any) -> FasterRcnnSettings:
    """What the renamed weights show, and what is `known`. The backbone is a ResNet unless it is known."""

    def count(prefix: str) -> int:
        return len(
            {name.removeprefix(prefix).partition(".")[0] for name in weights if name.startswith(prefix)}
        )

    channels = len(weights["pyramid.lateral.3.0.weight"])
    layers = max(count("box_head.linears."), 1)
    if "backbone" not in known:
        bottlenecks = "stages.body.layer1.0.conv3.weight" in weights
        known["backbone"] = _RESNETS[bottlenecks, count("stages.body.layer3.")]
    return FasterRcnnSettings(
        pyramid_channels=channels,
        pyramid_norm="pyramid.lateral.0.1.weight" in weights,
        proposal_convs=max(count("proposal_head.convs."), 1),
        head_convs=count("box_head.convs."),
        head_widths=tuple(len(weights[f"box_head.linears.{layer}.weight"]) for layer in range(layers)),
        **known,
    )


def put_channels_last(weights: dict[str, Tensor]) -> None:
    """Others flatten a pooled region as (C, GRID, GRID); our box head reads (GRID, GRID, C)."""
    first = weights["box_head.linears.0.weight"]
    weights["box_head.linears.0.weight"] = first.unflatten(1, (-1, GRID * GRID)).transpose(1, 2).flatten(1)


def class_names(
    weights: Mapping[str, Tensor], given: Sequence[str] | None, usual: Sequence[str], origin: str
) -> Sequence[str]:
    """The `given` names, or else the `usual` ones if the checkpoint has as many classes."""
    if "box_head.classifier.bias" not in weights:
        raise InputError(f"{origin}: the box head's classifier is missing")
    count = weights["box_head.classifier.bias"].numel() - 1
    classes = given or (usual if count == len(usual) else ())
    if len(classes) != count:
        raise InputError(
            f"{origin}: the checkpoint has {count} classes besides the background, but {len(classes)} names; "
            "list them in label order with the `classes` setting"
        )
    return classes
