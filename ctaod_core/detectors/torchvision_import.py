"""torchvision's Faster R-CNN checkpoints on ResNet backbones, both head versions."""

import argparse
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_V2_Weights, FasterRCNN_ResNet50_FPN_Weights

from ctaod_core.detectors.checkpoints import load_strictly
from ctaod_core.detectors.faster_rcnn import FasterRcnn, FasterRcnnSettings
from ctaod_core.detectors.roi_align import GRID
from ctaod_core.errors import InputError

_V1, _V2 = FasterRCNN_ResNet50_FPN_Weights.COCO_V1, FasterRCNN_ResNet50_FPN_V2_Weights.COCO_V1
NAMED_WEIGHTS = {
    "fasterrcnn_resnet50_fpn": _V1,
    "FasterRCNN_ResNet50_FPN_Weights.COCO_V1": _V1,
    "FasterRCNN_ResNet50_FPN_Weights.DEFAULT": _V1,
    "fasterrcnn_resnet50_fpn_v2": _V2,
    "FasterRCNN_ResNet50_FPN_V2_Weights.COCO_V1": _V2,
    "FasterRCNN_ResNet50_FPN_V2_Weights.DEFAULT": _V2,
}

# By whether the blocks are bottlenecks, and how many the third stage has.
_RESNETS = {
    (False, 2): "resnet18",
    (False, 6): "resnet34",
    (True, 6): "resnet50",
    (True, 23): "resnet101",
    (True, 36): "resnet152",
}
# The published first version predates the extra `.0` that torchvision's modules have now.
_RENAMES = (
    (r"^backbone\.(fpn\.\w+\.\d)\.(weight|bias)$", r"backbone.\1.0.\2"),
    (r"^backbone\.body\.", "stages.body."),
    (r"^backbone\.fpn\.inner_blocks\.", "pyramid.lateral."),
    (r"^backbone\.fpn\.layer_blocks\.", "pyramid.output."),
    (r"^rpn\.head\.conv\.(weight|bias)$", r"proposal_head.convs.0.\1"),
    (r"^rpn\.head\.conv\.(\d)\.0\.", r"proposal_head.convs.\1."),
    (r"^rpn\.head\.cls_logits\.", "proposal_head.objectness."),
    (r"^rpn\.head\.bbox_pred\.", "proposal_head.offsets."),
    (r"^roi_heads\.box_head\.(fc6|\d)\.(weight|bias)$", r"box_head.linears.0.\2"),
    (r"^roi_heads\.box_head\.fc7\.", "box_head.linears.1."),
    (r"^roi_heads\.box_head\.(\d)\.", r"box_head.convs.\1."),
    (r"^roi_heads\.box_predictor\.cls_score\.", "box_head.classifier."),
    (r"^roi_heads\.box_predictor\.bbox_pred\.", "box_head.regressor."),
)


def named_weights_file(name: str) -> Path:
    """The file in torchvision's own cache, downloaded and checked if need be."""
    weights = NAMED_WEIGHTS[name]
    path = Path(torch.hub.get_dir()) / "checkpoints" / Path(weights.url).name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(weights.url, str(path), hash_prefix=_published_hash(weights))
        except (OSError, RuntimeError) as error:
            raise InputError(f"{name}: cannot download {weights.url} ({error}); save it as {path}") from error
    return path


def _published_hash(weights: Any) -> str:
    return Path(weights.url).stem.rpartition("-")[2]


def read_torch_file(path: Path) -> Mapping[str, Tensor]:
    try:
        # torchvision's training script saves its command-line arguments beside the weights.
        with torch.serialization.safe_globals([argparse.Namespace]):
            state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # the unpickler raises whatever the broken file provokes
        raise InputError(
            f"{path}: not a checkpoint that can be read without running its code ({type(error).__name__}); "
            "save the model with torch.save(model.state_dict(), path)"
        ) from error
    for wrapper in ("model", "state_dict", "model_state_dict"):
        if isinstance(state, Mapping) and wrapper in state:
            state = state[wrapper]
    if not isinstance(state, Mapping) or not all(isinstance(value, Tensor) for value in state.values()):
        raise InputError(f"{path}: holds no state dict")
    return state


def import_torchvision(
    state: Mapping[str, Tensor], origin: str, classes: Sequence[str] | None = None, digest: str = ""
) -> FasterRcnn:
    """`classes` leaves out the background. `digest` is the file's SHA-256."""
    weights = {_renamed(str(name)): tensor for name, tensor in state.items()}
    try:
        settings = _settings_of(weights, digest)
        first = weights["box_head.linears.0.weight"]
        # torchvision flattens a region channels first, and puts the background first.
        weights["box_head.linears.0.weight"] = (
            first.unflatten(1, (-1, GRID * GRID)).transpose(1, 2).flatten(1)
        )
        for kind in ("weight", "bias"):
            weights[f"box_head.classifier.{kind}"] = weights[f"box_head.classifier.{kind}"].roll(-1, 0)
            weights[f"box_head.regressor.{kind}"] = weights[f"box_head.regressor.{kind}"][4:]
    except (KeyError, RuntimeError) as error:
        raise InputError(
            f"{origin}: these weights are not a whole torchvision Faster R-CNN with a ResNet-FPN backbone "
            f"(missing or misshapen: {error})"
        ) from error

    count = len(weights["box_head.classifier.bias"]) - 1
    coco = _V1.meta["categories"][1:]
    classes = classes or (coco if count == len(coco) else ())
    if len(classes) != count:
        raise InputError(
            f"{origin}: the checkpoint has {count} classes besides the background, but {len(classes)} names; "
            "list them in label order with the `classes` setting"
        )
    detector = FasterRcnn(settings, classes)
    load_strictly(detector, weights, origin)
    return detector


def _renamed(name: str) -> str:
    name = name.removeprefix("module.")
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _settings_of(weights: Mapping[str, Tensor], digest: str) -> FasterRcnnSettings:
    def count(prefix: str) -> int:
        return len(
            {name.removeprefix(prefix).partition(".")[0] for name in weights if name.startswith(prefix)}
        )

    channels = len(weights["pyramid.lateral.3.0.weight"])
    layers = max(count("box_head.linears."), 1)
    return FasterRcnnSettings(
        backbone=_RESNETS["stages.body.layer1.0.conv3.weight" in weights, count("stages.body.layer3.")],
        pyramid_channels=channels,
        pyramid_norm="pyramid.lateral.0.1.weight" in weights,
        proposal_convs=max(count("proposal_head.convs."), 1),
        head_convs=count("box_head.convs."),
        head_widths=tuple(len(weights[f"box_head.linears.{layer}.weight"]) for layer in range(layers)),
        # torchvision runs its published first version without epsilon, as it was trained.
        norm_eps=0.0 if digest.startswith(_published_hash(_V1)) else 1e-5,
    )
