"""The second stage: from pooled regions to features, classes and offsets."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ctaod_core.data.records import Targets, TrainingRegions
from ctaod_core.detectors import boxes
from ctaod_core.detectors.precision import Float32Linear
from ctaod_core.detectors.pyramid import conv_block
from ctaod_core.detectors.roi_align import GRID
from ctaod_core.detectors.sampling import assign, draw

OFFSET_WEIGHTS = (10.0, 5.0)
LEAST_OVERLAP = 0.5  # of a positive region with its object


class BoxHead(nn.Module):
    def __init__(self, channels: int, convs: int, widths: tuple[int, ...], logits: int, boxes: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(conv_block(channels, channels, 3, norm=True) for _ in range(convs))
        inputs = (GRID * GRID * channels, *widths[:-1])
        self.linears = nn.ModuleList(nn.Linear(*sizes) for sizes in zip(inputs, widths, strict=True))
        self.classifier = Float32Linear(widths[-1], logits)
        self.regressor = Float32Linear(widths[-1], boxes * 4)
        for layer, spread in ((self.classifier, 0.01), (self.regressor, 0.001)):
            nn.init.normal_(layer.weight, std=spread)
            nn.init.zeros_(layer.bias)

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        return self.predict(self.features(pooled))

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
    proposals: Tensor, valid: Tensor, targets: Targets, count: int, positive_share: float, classes: int
) -> TrainingRegions:
    """Draw from the proposals and the ground-truth boxes themselves."""
    candidates = torch.cat([proposals, targets.xyxy], 1)
    usable = torch.cat([valid, targets.is_object()], 1)
    assignment = assign(candidates, usable, targets, low=LEAST_OVERLAP, high=LEAST_OVERLAP)
    sample = draw(assignment, targets.seeds + 1, count, positive_share)
    regions, target = boxes.pick(candidates, sample.chosen), boxes.pick(assignment.target, sample.chosen)
    return labelled_regions(regions, sample.shares(), sample.positive, target, targets, classes)


def labelled_regions(
    xyxy: Tensor,
    shares: Tensor,
    positive: Tensor,
    target: Tensor,
    targets: Targets,
    classes: int,
    weights: tuple[float, float] = OFFSET_WEIGHTS,
) -> TrainingRegions:
    labels = torch.where(positive, boxes.pick(targets.labels, target), classes)
    offsets = boxes.encode(boxes.pick(targets.xyxy, target), xyxy, weights)
    return TrainingRegions(xyxy, shares, positive, target, labels, offsets)


def box_losses(
    logits: Tensor,
    offsets: Tensor,
    regions: TrainingRegions,
    *,
    binary: bool = False,
    smooth_below: float = 1 / 9,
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
    regression = functional.smooth_l1_loss(
        own_offsets, regions.offsets, beta=smooth_below, reduction="none"
    ).sum(-1)
    return {"class": classification * regions.shares, "box": regression * regions.positive * regions.shares}
