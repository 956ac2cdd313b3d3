"""CrowdDet (Chu et al., arXiv 2003.09163): each proposal predicts two objects, which NMS keeps apart."""

from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from ctaod_core.data.records import Detections, Images, Regions, Targets, TrainingRegions
from ctaod_core.detectors import ARCHITECTURES, boxes
from ctaod_core.detectors.box_head import LEAST_OVERLAP, OFFSET_WEIGHTS, box_losses, labelled_regions
from ctaod_core.detectors.faster_rcnn import FasterRcnn, FasterRcnnSettings, Proposed
from ctaod_core.detectors.final_boxes import final_boxes


class CrowdDetSettings(FasterRcnnSettings):
    architecture: Literal["crowddet"] = "crowddet"  # type: ignore[assignment]
    aspect_ratios: tuple[PositiveFloat, ...] = Field((1, 2, 3), min_length=1)
    score_threshold: float = Field(0.01, ge=0, lt=1)
    max_detections: PositiveInt = 300


@ARCHITECTURES.register("crowddet")
class CrowdDet(FasterRcnn):
    """A region's `regression` is (2, 5K + 1): each prediction's probabilities and offsets."""

    settings_type = CrowdDetSettings
    predicts_once = False
    positive_share = 0.5

    def head_outputs(self) -> tuple[int, int]:
        return 2 * (len(self.classes) + 1), 2 * len(self.classes)

    def decide(self, proposed: Proposed, targets: Targets | None) -> tuple[Regions, dict[str, Tensor]]:
        logits, offsets = (each.unflatten(2, (2, -1)) for each in self.box_head.predict(proposed.features))
        both = self.probabilities(logits.detach())
        surer = torch.where(both[:, :, 0, -1:] <= both[:, :, 1, -1:], both[:, :, 0], both[:, :, 1])
        regression = torch.cat([both, offsets.detach().flatten(3)], -1)
        regions = Regions(proposed.xyxy, proposed.features, surer, regression, proposed.valid)
        if targets is None or proposed.sampled is None:
            return regions, {}
        wanted = proposed.sampled, second_objects(proposed.sampled, targets, len(self.classes))
        return regions, paired_losses(logits, offsets, wanted, binary=self.is_binary)

    def detect(self, images: Images, regions: Regions) -> Detections:
        probabilities, offsets = regions.regression.flatten(1, 2).tensor_split([len(self.classes) + 1], -1)
        xyxy, valid = (each.repeat_interleave(2, 1) for each in (regions.xyxy, regions.valid))
        each_alone = Regions(xyxy, xyxy[..., :0], probabilities, offsets.unflatten(-1, (-1, 4)), valid)
        return final_boxes(images, each_alone, self.settings, OFFSET_WEIGHTS, set_size=2)


def second_objects(first: TrainingRegions, targets: Targets, classes: int) -> TrainingRegions:
    """Each region's best object but for its first, or background."""
    slots = torch.arange(targets.valid.shape[1], device=first.target.device)
    is_other = targets.is_object()[:, None] & (slots != first.target[..., None])
    overlap, target = (boxes.iou(first.xyxy, targets.xyxy) * is_other).max(2)
    return labelled_regions(first.xyxy, first.shares, overlap >= LEAST_OVERLAP, target, targets, classes)


def paired_losses(
    logits: Tensor, offsets: Tensor, wanted: Sequence[TrainingRegions], *, binary: bool = False
) -> dict[str, Tensor]:
    """Each (B, R), from `logits` (B, R, 2, K + 1) and `offsets` (B, R, 2, K, 4): of the cheaper pairing."""
    pairings = []
    for order in ((0, 1), (1, 0)):
        first, second = (
            box_losses(logits[:, :, own], offsets[:, :, own], regions, binary=binary, smooth_below=1.0)
            for own, regions in zip(order, wanted, strict=True)
        )
        pairings.append({name: first[name] + second[name] for name in first})
    straight, crossed = pairings
    is_straight = straight["class"] + straight["box"] <= crossed["class"] + crossed["box"]
    return {name: torch.where(is_straight, straight[name], crossed[name]) for name in straight}
