"""A detector from a model that the user's program already holds. That model is never changed."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.resnet import BasicBlock, Bottleneck

from ctaod_core.detectors.base import Detector
from ctaod_core.detectors.detr import Detr
from ctaod_core.detectors.precision import is_batch_norm
from ctaod_core.detectors.stock import DETR_FAMILY, StockDetr, StockTorchvision
from ctaod_core.detectors.torchvision_import import COCO_LABELS, import_torchvision
from ctaod_core.errors import InputError


def wrap_model(model: Any, classes: Sequence[str] | None = None) -> Detector:
    """`classes` names the labels, background left out, in place of the model's own names."""
    kind = getattr(getattr(model, "config", None), "model_type", None)
    detector: Detector
    if isinstance(model, Detector):
        detector = copy.copy(model)
    elif isinstance(model, detection.FasterRCNN | detection.RetinaNet | detection.FCOS):
        detector = _from_torchvision(model)
    elif kind in ("detr", *DETR_FAMILY) and type(model).__name__.endswith("ForObjectDetection"):
        detector = (Detr if kind == "detr" else StockDetr)(copy.deepcopy(model).float())
    else:
        raise InputError(
            f"cannot wrap a {type(model).__name__}; give torchvision's FasterRCNN, RetinaNet or FCOS, or "
            f"transformers' model for object detection of type detr, {', '.join(DETR_FAMILY)}"
        )
    return detector.named(classes, type(model).__name__)


def _from_torchvision(model: Any) -> Detector:
    if hasattr(model, "head"):
        count = model.head.classification_head.num_classes - 1
    else:
        count = model.roi_heads.box_predictor.cls_score.out_features - 1
    # A label without a name goes by torchvision's own number.
    classes = tuple(COCO_LABELS if count == len(COCO_LABELS) else map(str, range(1, count + 1)))
    transform = model.transform
    if transform.fixed_size:
        raise InputError("this model's `fixed_size` is not supported; give it `min_size` and `max_size`")
    detector = _imported(model, classes) or StockTorchvision(copy.deepcopy(model), classes)
    detector.short_side, detector.long_side = transform.min_size[-1], transform.max_size
    for own, theirs in (
        (detector.pixel_mean, transform.image_mean),
        (detector.pixel_std, transform.image_std),
    ):
        own.copy_(255 * torch.tensor(theirs))
    return detector


def _imported(model: Any, classes: Sequence[str]) -> Detector | None:
    """Our own Faster R-CNN, which is faster and suits every method, if it would compute the same."""
    with suppress(AttributeError, ValueError, TypeError, InputError):  # a part is of another make
        heads, rpn, body = model.roi_heads, model.rpn, model.backbone.body
        pool, (ratios,) = heads.box_roi_pool, set(map(tuple, rpn.anchor_generator.aspect_ratios))
        (epsilon,) = {each.eps for each in model.modules() if is_batch_norm(each)}
        is_usual = (
            isinstance(body.layer1[0], BasicBlock | Bottleneck)
            and all(each.dilation == (1, 1) for each in body.modules() if isinstance(each, nn.Conv2d))
            and (tuple(pool.output_size), pool.sampling_ratio, pool.canonical_level) == ((7, 7), 2, 4)
            and list(pool.featmap_names) == ["0", "1", "2", "3"]
            and tuple(heads.box_coder.weights) == (10, 10, 5, 5)
            and (rpn.nms_thresh, rpn.score_thresh) == (0.7, 0)
            and rpn._pre_nms_top_n["testing"] == rpn._post_nms_top_n["testing"]
        )
        known = {
            "anchor_sizes": [size for (size,) in rpn.anchor_generator.sizes],
            "aspect_ratios": ratios,
            "proposals": rpn._post_nms_top_n["testing"],
            "canonical_size": pool.canonical_scale,
            "score_threshold": heads.score_thresh,
            "nms_threshold": heads.nms_thresh,
            "max_detections": heads.detections_per_img,
            "norm_eps": epsilon,
        }
        if is_usual:
            return import_torchvision(model.state_dict(), "the model", classes, **known)
    return None
