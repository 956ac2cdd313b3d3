"""Faster R-CNN with a feature pyramid (Ren et al., arXiv 1506.01497). The defaults are torchvision's."""

from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from ctaod_core.data.records import Detections, DetectorOutput, Images, Regions, SecondStage, Targets
from ctaod_core.detectors import ARCHITECTURES
from ctaod_core.detectors.backbones import PYRAMID_STRIDES
from ctaod_core.detectors.block_variants import move_strides_to_1x1, use_detection_swin
from ctaod_core.detectors.box_head import BoxHead, box_losses, final_boxes, sample_regions
from ctaod_core.detectors.proposal_head import ProposalHead, proposal_losses, propose
from ctaod_core.detectors.pyramid import FeaturePyramid
from ctaod_core.detectors.pyramid_detector import PyramidDetector, PyramidSettings
from ctaod_core.detectors.roi_align import roi_align
from ctaod_core.detectors.sparse_backward import with_sparse_backward


class FasterRcnnSettings(PyramidSettings):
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


@ARCHITECTURES.register("faster-rcnn")
class FasterRcnn(PyramidDetector):
    settings_type = FasterRcnnSettings
    settings: FasterRcnnSettings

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
        self.box_head = BoxHead(channels, settings.head_convs, settings.head_widths, len(classes))
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eps = settings.norm_eps
        self.eval()

    def forward(self, images: Images, targets: Targets | None = None) -> DetectorOutput:
        settings = self.settings
        levels = self.pyramid(self.stages(self.normalised(images)))
        levels.append(levels[-1][:, :, ::2, ::2])
        anchors = self.proposal_head(levels, images)
        xyxy, valid = propose(
            anchors, images, settings.proposals if targets is None else settings.training_proposals
        )
        if targets is not None:
            sampled = sample_regions(xyxy, valid, targets, settings.training_regions, len(self.classes))
            xyxy, valid = sampled.xyxy, sampled.shares > 0
            features = self.box_head.features(grids := self._grids(levels, xyxy))
        elif self.box_head.is_frozen():
            features = with_sparse_backward(self._features, levels[:4], xyxy)
        else:
            features = self._features(levels, xyxy)
        logits, offsets = self.box_head.predict(features)

        maps = images.feature_maps(levels, PYRAMID_STRIDES)
        regions = Regions(xyxy, features, self.probabilities(logits.detach()), offsets.detach(), valid)
        if targets is None:
            return DetectorOutput(maps, regions, {}, {})
        losses = box_losses(logits, offsets, sampled, binary=self._is_binary)
        of_anchors = proposal_losses(self.proposal_head, levels, torch.cat(anchors.anchors), images, targets)
        return DetectorOutput(maps, regions, losses, of_anchors, SecondStage(sampled, grids))

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self._is_binary else logits.softmax(-1)

    def region_logits(self, grids: Tensor) -> Tensor:
        """(B, R, K + 1), for objectives that change the RoI features."""
        return self.box_head.predict(self.box_head.features(grids))[0]

    def region_losses(self, stage: SecondStage) -> dict[str, Tensor]:
        logits, offsets = self.box_head.predict(self.box_head.features(stage.grids))
        return box_losses(logits, offsets, stage.regions, binary=self._is_binary)

    def detect(self, images: Images, regions: Regions) -> Detections:
        return final_boxes(images, regions, self.settings)

    def object_features(
        self, images: Images, output: DetectorOutput, targets: Targets
    ) -> tuple[Tensor, Tensor]:
        levels = [feature_map.values for feature_map in output.feature_maps]
        return self._features(levels, targets.xyxy), targets.is_object()

    @property
    def _is_binary(self) -> bool:
        return self.settings.class_loss == "binary"

    def _features(self, levels: Sequence[Tensor], xyxy: Tensor) -> Tensor:
        return self.box_head.features(self._grids(levels, xyxy))

    def _grids(self, levels: Sequence[Tensor], xyxy: Tensor) -> Tensor:
        return roi_align(
            levels[:4], xyxy, self.settings.canonical_size, aligned=self.settings.aligned_pooling
        )
