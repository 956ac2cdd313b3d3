"""torchvision's Faster R-CNN checkpoints on ResNet backbones, both head versions."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_V2_Weights, FasterRCNN_ResNet50_FPN_Weights

from ctaod_core.detectors.checkpoints import load_strictly
from ctaod_core.detectors.faster_rcnn import FasterRcnn
from ctaod_core.detectors.foreign_weights import class_names, put_channels_last, renamed, settings_of
from ctaod_core.errors import InputError

_V1, _V2 = FasterRCNN_ResNet50_FPN_Weights.COCO_V1, FasterRCNN_ResNet50_FPN_V2_Weights.COCO_V1
COCO_LABELS = _V1.meta["categories"][1:]
NAMED_WEIGHTS = {
    "fasterrcnn_resnet50_fpn": _V1,
    "FasterRCNN_ResNet50_FPN_Weights.COCO_V1": _V1,
    "FasterRCNN_ResNet50_FPN_Weights.DEFAULT": _V1,
    "fasterrcnn_resnet50_fpn_v2": _V2,
    "FasterRCNN_ResNet50_FPN_V2_Weights.COCO_V1": _V2,
    "FasterRCNN_ResNet50_FPN_V2_Weights.DEFAULT": _V2,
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


def import_torchvision(
    state: Mapping[str, Tensor],
    origin: str,
    classes: Sequence[str] | None = None,
    digest: str = "",
    **known: Any,
) -> FasterRcnn:
    """`classes` leaves out the background. `digest` is the file's SHA-256. `known` are settings."""
    weights = renamed(state, _RENAMES)
    try:
        # torchvision runs its published first version without epsilon, as it was trained.
        known.setdefault("norm_eps", 0.0 if digest.startswith(_published_hash(_V1)) else 1e-5)
        settings = settings_of(weights, **known)
        put_channels_last(weights)
        # torchvision puts the background first.
        for kind in ("weight", "bias"):
            weights[f"box_head.classifier.{kind}"] = weights[f"box_head.classifier.{kind}"].roll(-1, 0)
            weights[f"box_head.regressor.{kind}"] = weights[f"box_head.regressor.{kind}"][4:]
    except (KeyError, RuntimeError) as error:
        raise InputError(
            f"{origin}: these weights are not a whole torchvision Faster R-CNN with a ResNet-FPN backbone "
            f"(missing or misshapen: {error})"
        ) from error

    detector = FasterRcnn(settings, class_names(weights, classes, COCO_LABELS, origin))
    load_strictly(detector, weights, origin)
    return detector
