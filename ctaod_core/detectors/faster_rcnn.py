"""Faster R-CNN with a feature pyramid (Ren et al., arXiv 1506.01497). The defaults are torchvision's."""

from collections.abc import Sequence

from pydantic import Field, PositiveFloat, PositiveInt, field_validator
from torch import Tensor, nn

from ctaod_core.data.records import Detections, DetectorOutput, FeatureMap, Images, Regions, Targets
from ctaod_core.detectors.backbones import PYRAMID_STRIDES, Backbone, FeaturePyramid, timm_model
from ctaod_core.detectors.base import Detector
from ctaod_core.detectors.block_variants import move_strides_to_1x1, use_detection_swin
from ctaod_core.detectors.box_head import BoxHead, box_losses, final_boxes, sample_regions
from ctaod_core.detectors.proposal_head import ProposalHead, proposal_losses, propose
from ctaod_core.detectors.roi_align import roi_align
from ctaod_core.settings import Settings


class FasterRcnnSettings(Settings):
    backbone: str = "resnet50"
    stride_in_1x1: bool = False  # ResNet bottlenecks stride in their first convolution
    detection_swin: bool = False  # Swin blocks pad before they shift, and their norms' epsilon is 1e-6
    short_side: int = Field(800, ge=32, le=4096)
    pyramid_channels: PositiveInt = 256
    pyramid_norm: bool = False
    anchor_sizes: tuple[PositiveFloat, ...] = Field((32, 64, 128, 256, 512), min_length=5, max_length=5)
    aspect_ratios: tuple[PositiveFloat, ...] = Field((0.5, 1, 2), min_length=1)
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
    score_threshold: float = Field(0.05, ge=0, lt=1)
    nms_threshold: float = Field(0.5, gt=0, le=1)
    max_detections: PositiveInt = 100

    @field_validator("backbone")
    @classmethod
    def _exists(cls, name: str) -> str:
        timm_model(name)
        return name


class FasterRcnn(Detector):
    def __init__(
        self, settings: FasterRcnnSettings, classes: Sequence[str], *, pretrained: bool = False
    ) -> None:
        super().__init__(classes, settings.short_side)
        self.settings = settings
        channels = settings.pyramid_channels
        self.stages = Backbone(settings.backbone, pretrained=pretrained)
        if settings.stride_in_1x1:
            move_strides_to_1x1(self.stages)
        if settings.detection_swin:
            use_detection_swin(self.stages)
        self.pyramid = FeaturePyramid(self.stages.channels, channels, norm=settings.pyramid_norm)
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

    @property
    def backbone(self) -> Backbone:
        return self.stages

    def forward(self, images: Images, targets: Targets | None = None) -> DetectorOutput:
        settings = self.settings
        levels = self.pyramid(self.stages(self.normalised(images)))
        anchors = self.proposal_head(levels, images)
        xyxy, valid = propose(
            anchors, images, settings.proposals if targets is None else settings.training_proposals
        )
        if targets is not None:
            sampled = sample_regions(xyxy, valid, targets, settings.training_regions, len(self.classes))
            xyxy, valid = sampled.xyxy, sampled.sample.valid
        features = self._region_features(levels, xyxy)
        logits, offsets = self.box_head.predict(features)

        maps = [
            FeatureMap(level, images.mask(level.shape[2], level.shape[3], stride))
            for level, stride in zip(levels, PYRAMID_STRIDES, strict=True)
        ]
        regions = Regions(xyxy, features, logits.detach().softmax(-1), offsets.detach(), valid)
        if targets is None:
            return DetectorOutput(maps, regions, {}, {})
        return DetectorOutput(
            maps, regions, box_losses(logits, offsets, sampled), proposal_losses(anchors, images, targets)
        )

    def detect(self, images: Images, regions: Regions) -> Detections:
        settings = self.settings
        return final_boxes(
            images, regions, settings.score_threshold, settings.nms_threshold, settings.max_detections
        )

    def object_features(
        self, images: Images, output: DetectorOutput, targets: Targets
    ) -> tuple[Tensor, Tensor]:
        levels = [feature_map.values for feature_map in output.feature_maps]
        return self._region_features(levels, targets.xyxy), targets.is_object()

    def _region_features(self, levels: Sequence[Tensor], xyxy: Tensor) -> Tensor:
        settings = self.settings
        pooled = roi_align(levels[:4], xyxy, settings.canonical_size, aligned=settings.aligned_pooling)
        return self.box_head.features(pooled)
