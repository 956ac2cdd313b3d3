"""Faster R-CNN with a feature pyramid (Ren et al., arXiv 1506.01497). The defaults are torchvision's."""

from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from ctaod_core.data.records import (
    Detections,
    DetectorOutput,
    Images,
    Regions,
    SecondStage,
    Targets,
    TrainingRegions,
)
from ctaod_core.detectors import ARCHITECTURES
from ctaod_core.detectors.backbones import PYRAMID_STRIDES
from ctaod_core.detectors.block_variants import move_strides_to_1x1, use_detection_swin
from ctaod_core.detectors.box_head import OFFSET_WEIGHTS, BoxHead, box_losses, sample_regions
from ctaod_core.detectors.final_boxes import final_boxes
from ctaod_core.detectors.proposal_head import ProposalHead, proposal_losses, propose
from ctaod_core.detectors.pyramid import FeaturePyramid
from ctaod_core.detectors.pyramid_detector import AnchorSettings, PyramidDetector
from ctaod_core.detectors.roi_align import roi_align
from ctaod_core.detectors.sparse_backward import with_sparse_backward


class FasterRcnnSettings(AnchorSettings):
    architecture: Literal["faster-rcnn"] = "faster-rcnn"
    stride_in_1x1: bool = False  # ResNet bottlenecks stride in their first convolution
    detection_swin: bool = False  # Swin blocks pad before they shift, and their norms' epsilon is 1e-6
    pyramid_norm: bool = False
    exact_anchors: bool = False  # corners are not rounded, and each level is spaced by its stride
    proposal_convs: PositiveInt = 1
    proposals: PositiveInt = 1000
    training_proposals: PositiveInt = 2000
    training_regions: int = Field(512, ge=4)
    canonical_size: PositiveFloat = 224
    aligned_pooling: bool = False  # RoIAlign shifts by half a cell, and samples about once per cell
    head_convs: int = Field(0, ge=0)
    head_widths: tuple[PositiveInt, ...] = Field((1024, 1024), min_length=1)
    norm_eps: float = Field(1e-5, ge=0)
    class_loss: Literal["softmax", "binary"] = "softmax"


class Proposed(NamedTuple):
    images: Images
    levels: list[Tensor]
    xyxy: Tensor  # (B, R, 4)
    valid: Tensor  # (B, R)
    features: Tensor  # (B, R, D), from the box head
    sampled: TrainingRegions | None  # with targets


@ARCHITECTURES.register("faster-rcnn")
class FasterRcnn(PyramidDetector):
    settings_type = FasterRcnnSettings
    settings: FasterRcnnSettings
    predicts_once: ClassVar[bool] = True  # for each region, from its RoI features
    positive_share: ClassVar[float] = 0.25  # at most, of the regions that it learns from

    def __init__(
        self, settings: FasterRcnnSettings, classes: Sequence[str], *, pretrained: bool = False
    ) -> None:
        super().__init__(settings, classes, pretrained=pretrained)
        channels = settings.pyramid_channels
        if settings.stride_in_1x1:
            move_strides_to_1x1(self.stages)
        if settings.detection_swin:
            use_detection_swin(self.stages)
        self.pyramid = FeaturePyramid(self.stages, channels, norm=settings.pyramid_norm)
        self.proposal_head = ProposalHead(
            channels,
            settings.proposal_convs,
            settings.anchor_sizes,
            settings.aspect_ratios,
            exact_anchors=settings.exact_anchors,
        )
        self.box_head = self.new_head()
        self.finish_building()

    def finish_building(self) -> None:
        """Again after adding layers that have norms."""
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eps = self.settings.norm_eps
        self.eval()

    def head_outputs(self) -> tuple[int, int]:
        """How many logits and boxes a head gives for each region."""
        return len(self.classes) + 1, len(self.classes)

    def new_head(self) -> BoxHead:
        settings = self.settings
        return BoxHead(
            settings.pyramid_channels, settings.head_convs, settings.head_widths, *self.head_outputs()
        )

    def forward(self, images: Images, targets: Targets | None = None) -> DetectorOutput:
        return self.from_stages(self.stages(self.normalised(images)), images, targets)

    def from_stages(self, stages: list[Tensor], images: Images, targets: Targets | None) -> DetectorOutput:
        settings, levels = self.settings, self.pyramid(stages)
        levels.append(levels[-1][:, :, ::2, ::2])
        maps, anchors = images.feature_maps(levels, PYRAMID_STRIDES), self.proposal_head(levels, images)
        count = settings.proposals if targets is None else settings.training_proposals
        xyxy, valid = propose(anchors, images, count, clipped=self.clips_boxes)
        if targets is None:
            if self.box_head.is_frozen():
                features = with_sparse_backward(self._features, levels[:4], xyxy)
            else:
                features = self._features(levels, xyxy)
            return DetectorOutput(
                maps, *self.decide(Proposed(images, levels, xyxy, valid, features, None), None), {}
            )
        sampled = sample_regions(
            xyxy, valid, targets, settings.training_regions, self.positive_share, len(self.classes)
        )
        features = self.box_head.features(grids := self.grids(levels, sampled.xyxy))
        proposed = Proposed(images, levels, sampled.xyxy, sampled.shares > 0, features, sampled)
        regions, losses = self.decide(proposed, targets)
        of_anchors = proposal_losses(self.proposal_head, levels, torch.cat(anchors.anchors), images, targets)
        return DetectorOutput(maps, regions, losses, of_anchors, SecondStage(sampled, grids))

    def decide(self, proposed: Proposed, targets: Targets | None) -> tuple[Regions, dict[str, Tensor]]:
        """The regions and, with `targets`, each one's losses."""
        logits, offsets = self.box_head.predict(proposed.features)
        probabilities, sampled = self.probabilities(logits.detach()), proposed.sampled
        regions = Regions(proposed.xyxy, proposed.features, probabilities, offsets.detach(), proposed.valid)
        return regions, {} if sampled is None else box_losses(logits, offsets, sampled, binary=self.is_binary)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.is_binary else logits.softmax(-1)

    def region_logits(self, grids: Tensor) -> Tensor:
        """(B, R, K + 1), for objectives that change the RoI features. It needs `predicts_once`."""
        return self.box_head.forward(grids)[0]

    def region_losses(self, stage: SecondStage) -> dict[str, Tensor]:
        return box_losses(*self.box_head.forward(stage.grids), stage.regions, binary=self.is_binary)

    def detect(self, images: Images, regions: Regions) -> Detections:
        return final_boxes(images, regions, self.settings, OFFSET_WEIGHTS)

    def object_features(
        self, images: Images, output: DetectorOutput, targets: Targets
    ) -> tuple[Tensor, Tensor]:
        levels = [feature_map.values for feature_map in output.feature_maps]
        return self._features(levels, targets.xyxy), targets.is_object()

    @property
    def is_binary(self) -> bool:
        return self.settings.class_loss == "binary"

    def _features(self, levels: Sequence[Tensor], xyxy: Tensor) -> Tensor:
        return self.box_head.features(self.grids(levels, xyxy))

    def grids(self, levels: Sequence[Tensor], xyxy: Tensor) -> Tensor:
        return roi_align(
            levels[:4], xyxy, self.settings.canonical_size, aligned=self.settings.aligned_pooling
        )
