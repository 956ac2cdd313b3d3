"""The second stage: from pooled regions to features, classes and final boxes."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ctaod_core.data.records import Detections, Images, Regions, Targets, TrainingRegions
from ctaod_core.detectors import boxes
from ctaod_core.detectors.nms import survivors
from ctaod_core.detectors.precision import Float32Linear
from ctaod_core.detectors.pyramid import conv_block
from ctaod_core.detectors.pyramid_detector import PyramidSettings
from ctaod_core.detectors.roi_align import GRID
from ctaod_core.detectors.sampling import assign, draw

_OFFSET_WEIGHTS = (10.0, 5.0)
_MIN_SIDE = 1e-2
# Region-class pairs that enter NMS. More pairs than this above the score threshold change the result only
# if fewer than `max_detections` of the best survive.
_MAX_CANDIDATES = 4096


class BoxHead(nn.Module):
    def __init__(self, channels: int, convs: int, widths: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(conv_block(channels, channels, 3, norm=True) for _ in range(convs))
        inputs = (GRID * GRID * channels, *widths[:-1])
        self.linears = nn.ModuleList(nn.Linear(*sizes) for sizes in zip(inputs, widths, strict=True))
        self.classifier = Float32Linear(widths[-1], classes + 1)
        self.regressor = Float32Linear(widths[-1], classes * 4)
        for layer, spread in ((self.classifier, 0.01), (self.regressor, 0.001)):
            nn.init.normal_(layer.weight, std=spread)
            nn.init.zeros_(layer.bias)

    def is_frozen(self) -> bool:
        return not any(parameter.requires_grad for parameter in self.parameters())

    def features(self, pooled: Tensor) -> Tensor:
        """(B, R, GRID, GRID, C) to (B, R, D): the last hidden layer before its ReLU."""
        maps = pooled.flatten(0, 1).permute(0, 3, 1, 2)
        for conv in self.convs:
            maps = functional.relu(conv(maps), inplace=True)
        features = self.linears[0](maps.permute(0, 2, 3, 1).flatten(1))
        for linear in self.linears[1:]:
            features = linear(functional.relu(features))
        return features.unflatten(0, pooled.shape[:2])

    def predict(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Logits (B, R, K + 1) with background last, and offsets (B, R, K, 4)."""
        hidden = functional.relu(features).float()
        return self.classifier(hidden), self.regressor(hidden).unflatten(-1, (-1, 4))


def sample_regions(
    proposals: Tensor, valid: Tensor, targets: Targets, count: int, classes: int
) -> TrainingRegions:
    """Draw from the proposals and the ground-truth boxes themselves, a quarter of them positive."""
    candidates = torch.cat([proposals, targets.xyxy], 1)
    assignment = assign(candidates, torch.cat([valid, targets.is_object()], 1), targets, low=0.5, high=0.5)
    sample = draw(assignment, targets.seeds + 1, count, positive_share=0.25)
    regions, target = boxes.pick(candidates, sample.chosen), boxes.pick(assignment.target, sample.chosen)
    labels = torch.where(sample.positive, boxes.pick(targets.labels, target), classes)
    offsets = boxes.encode(boxes.pick(targets.xyxy, target), regions, _OFFSET_WEIGHTS)
    return TrainingRegions(regions, sample.shares(), sample.positive, target, labels, offsets)


def box_losses(
    logits: Tensor, offsets: Tensor, regions: TrainingRegions, *, binary: bool = False
) -> dict[str, Tensor]:
    """Each (B, R). With `binary`, each class and the background are told from the rest on their own."""
    own_class = regions.labels.clamp(max=offsets.shape[2] - 1)[..., None, None]
    own_offsets = offsets.take_along_dim(own_class, 2)[:, :, 0]
    if binary:
        is_class = (regions.labels[..., None] == torch.arange(logits.shape[2], device=logits.device)).float()
        classification = functional.binary_cross_entropy_with_logits(logits, is_class, reduction="none").sum(
            -1
        )
    else:
        classification = functional.cross_entropy(logits.transpose(1, 2), regions.labels, reduction="none")
    regression = functional.smooth_l1_loss(own_offsets, regions.offsets, beta=1 / 9, reduction="none").sum(-1)
    return {"class": classification * regions.shares, "box": regression * regions.positive * regions.shares}


@torch.no_grad()
def final_boxes(
    images: Images,
    regions: Regions,
    settings: PyramidSettings,
    offset_weights: tuple[float, float] = _OFFSET_WEIGHTS,
) -> Detections:
    classes = regions.regression.shape[2]
    pair_scores = (regions.probabilities[..., :-1] * regions.valid[..., None]).flatten(1)  # (B, R * K)
    scores, pair = pair_scores.topk(min(_MAX_CANDIDATES, pair_scores.shape[1]))
    labels = pair % classes
    offsets = boxes.pick(regions.regression.flatten(1, 2), pair)
    moved = boxes.decode(offsets, boxes.pick(regions.xyxy, pair // classes), offset_weights)
    xyxy = boxes.clip(moved, images.extent())
    usable = (scores > settings.score_threshold) & (boxes.sides(xyxy) >= _MIN_SIDE).all(-1)
    keep = survivors(xyxy, labels, usable, settings.nms_threshold)
    scores, best = torch.where(keep, scores, -1).topk(min(settings.max_detections, scores.shape[1]))
    return Detections(boxes.pick(xyxy, best), boxes.pick(labels, best), scores.clamp(min=0), scores >= 0)
