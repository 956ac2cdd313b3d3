"""detectron2's Faster R-CNN FPN checkpoints, on a ResNet or Swin-T.

A checkpoint holds no config. What its weights do not show is taken from the configs of Yoo et al.
(arXiv 2312.08875), which for a ResNet are detectron2's own.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ctaod_core.data.class_maps.coco_names import COCO_CLASSES
from ctaod_core.detectors.checkpoints import load_strictly
from ctaod_core.detectors.faster_rcnn import FasterRcnn
from ctaod_core.detectors.foreign_weights import class_names, put_channels_last, renamed, settings_of
from ctaod_core.errors import InputError

# ImageNet's, as blue, green and red.
_MEAN, _STD = (103.53, 116.28, 123.675), (57.375, 57.12, 58.395)
_RESNET_STEM, _SWIN_STEM = "stages.body.conv1.weight", "stages.body.patch_embed.proj.weight"
_ANCHORS = "proposal_generator.anchor_generator.cell_anchors."

_RENAMES = (
    (r"^backbone\.bottom_up\.norm(\d)\.", r"stages.norms.\1."),
    (r"^backbone\.bottom_up\.(stem\.)?", "stages.body."),
    (r"\.res(\d)\.", lambda match: f".layer{int(match[1]) - 1}."),
    (r"^(stages\..*)conv(\d)\.norm\.", r"\1bn\2."),
    (r"\.shortcut\.norm\.", ".downsample.1."),
    (r"\.shortcut\.", ".downsample.0."),
    # timm merges patches at the start of a stage, detectron2 at the end of the one before.
    (r"\.layers\.(\d)\.downsample\.", lambda match: f".layers.{int(match[1]) + 1}.downsample."),
    (r"\.layers\.(\d)\.", r".layers_\1."),
    (r"^backbone\.fpn_(lateral|output)(\d)\.", lambda match: f"pyramid.{match[1]}.{int(match[2]) - 2}.0."),
    (r"^proposal_generator\.rpn_head\.conv\.", "proposal_head.convs.0."),
    (r"^proposal_generator\.rpn_head\.objectness_logits\.", "proposal_head.objectness."),
    (r"^proposal_generator\.rpn_head\.anchor_deltas\.", "proposal_head.offsets."),
    (r"^roi_heads\.box_head\.fc(\d)\.", lambda match: f"box_head.linears.{int(match[1]) - 1}."),
    (r"^roi_heads\.box_predictor\.cls_score\.", "box_head.classifier."),
    (r"^roi_heads\.box_predictor\.bbox_pred\.", "box_head.regressor."),
)


def is_detectron2(state: Mapping[str, Tensor]) -> bool:
    prefixes = ("backbone.bottom_up.", "proposal_generator.")
    return any(str(name).removeprefix("module.").startswith(prefixes) for name in state)


def import_detectron2(
    state: Mapping[str, Tensor], origin: str, classes: Sequence[str] | None = None
) -> FasterRcnn:
    """`classes` leaves out the background, which detectron2 puts last, as we do."""
    weights = {
        name: tensor
        for name, tensor in renamed(state, _RENAMES).items()
        # Boxes do not depend on masks, and the index follows from the window's size.
        if not name.startswith("roi_heads.mask_head.") and not name.endswith(".relative_position_index")
    }
    swin = _SWIN_STEM in weights
    stem = _SWIN_STEM if swin else _RESNET_STEM
    # Only older versions of detectron2 save these three.
    mean = weights.pop("pixel_mean", torch.tensor(_MEAN)).flatten().float()
    std = weights.pop("pixel_std", torch.tensor(_STD) if swin else torch.ones(3)).flatten().float()
    anchors = [weights.pop(name) for name in sorted(weights) if name.startswith(_ANCHORS)]
    try:
        weights[stem] = _stem_for_our_pixels(weights[stem], mean, std, origin)
        # Of the ResNets that detectron2 starts from, only the original takes unscaled pixels.
        original_resnet = bool((std == 1).all())
        backbone = (
            {"backbone": "swin-t", "detection_swin": True} if swin else {"stride_in_1x1": original_resnet}
        )
        settings = settings_of(weights, exact_anchors=True, aligned_pooling=True, **backbone)
        put_channels_last(weights)
    except (KeyError, IndexError, RuntimeError) as error:
        raise InputError(
            f"{origin}: these weights are not a whole detectron2 Faster R-CNN with a ResNet-FPN or "
            f"Swin-T-FPN backbone (missing or misshapen: {error})"
        ) from error

    detector = FasterRcnn(settings, class_names(weights, classes, COCO_CLASSES, origin))
    if not all(map(_same, anchors, detector.proposal_head.cell_anchors)):
        raise InputError(f"{origin}: only detectron2's default FPN anchors are supported")
    load_strictly(detector, weights, origin)
    return detector


def _stem_for_our_pixels(weight: Tensor, mean: Tensor, std: Tensor, origin: str) -> Tensor:
    """The first convolution (C, 3, k, k), for RGB pixels with ImageNet's mean and deviation."""
    rescaled = weight.float() / std[:, None, None]
    if _same(mean, torch.tensor(_MEAN)):
        rescaled = rescaled.flip(1)
    elif not _same(mean.flip(0), torch.tensor(_MEAN)):
        # Padding is zero after the mean is taken off, so no bias can make up for another mean.
        raise InputError(f"{origin}: only ImageNet's pixel mean is supported, not {mean.tolist()}")
    return rescaled * torch.tensor(_STD).flip(0)[:, None, None]


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first.float(), second, atol=0.01)
