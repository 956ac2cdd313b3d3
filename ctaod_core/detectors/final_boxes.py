"""From a detector's regions to the boxes that it reports."""

import torch
from torch import Tensor

from ctaod_core.data.records import Detections, Images, Regions
from ctaod_core.detectors import boxes
from ctaod_core.detectors.nms import survivors
from ctaod_core.detectors.pyramid_detector import PyramidSettings

_MIN_SIDE = 1e-2
# Region-class pairs that enter NMS. More pairs than this above the score threshold change the result only
# if fewer than `max_detections` of the best survive.
_MAX_CANDIDATES = 4096


@torch.no_grad()
def final_boxes(
    images: Images,
    regions: Regions,
    settings: PyramidSettings,
    offset_weights: tuple[float, float],
    set_size: int = 1,
) -> Detections:
    """`regression` is (B, R, K or 1, 4). Each `set_size` regions in a row never suppress each other."""
    classes = regions.probabilities.shape[2] - 1
    pair_scores = (regions.probabilities[..., :-1] * regions.valid[..., None]).flatten(1)  # (B, R * K)
    scores, pair = pair_scores.topk(min(_MAX_CANDIDATES, pair_scores.shape[1]))
    region, labels = pair // classes, pair % classes
    offsets = boxes.pick(
        regions.regression.flatten(1, 2), pair if regions.regression.shape[2] > 1 else region
    )
    whole = boxes.decode(offsets, boxes.pick(regions.xyxy, region), offset_weights)
    clipped = boxes.clip(whole, images.extent())
    usable = (scores > settings.score_threshold) & (boxes.sides(clipped) >= _MIN_SIDE).all(-1)
    xyxy, sets = clipped if settings.clip_boxes else whole, region // set_size if set_size > 1 else None
    keep = survivors(xyxy, labels, usable, settings.nms_threshold, sets)
    return best_of(Detections(xyxy, labels, scores, keep), settings.max_detections)


def best_of(found: Detections, count: int) -> Detections:
    scores: Tensor = torch.where(found.valid, found.scores, -1)
    scores, best = scores.topk(min(count, scores.shape[1]))
    return Detections(
        boxes.pick(found.xyxy, best), boxes.pick(found.labels, best), scores.clamp(min=0), scores >= 0
    )
