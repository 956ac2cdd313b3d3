"""What the detectors that we train have in common: a timm backbone, and settings that rebuild them."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, SerializeAsAny, field_validator

from ctaod_core.detectors import ARCHITECTURES
from ctaod_core.detectors.backbones import Backbone, build_backbone, timm_model
from ctaod_core.detectors.base import Detector
from ctaod_core.settings import Settings

DEFAULT_ARCHITECTURE = "faster-rcnn"


class PyramidSettings(Settings):
    architecture: str
    backbone: str = "resnet50"
    short_side: int = Field(800, ge=32, le=4096)
    pyramid_channels: PositiveInt = 256
    score_threshold: float = Field(0.05, ge=0, lt=1)
    nms_threshold: float = Field(0.5, gt=0, le=1)
    max_detections: PositiveInt = 100
    clip_boxes: bool = True  # false for labels that leave the image, such as a whole body's

    @field_validator("backbone")
    @classmethod
    def _exists(cls, name: str) -> str:
        timm_model(name)
        return name


class AnchorSettings(PyramidSettings):
    anchor_sizes: tuple[PositiveFloat, ...] = Field((32, 64, 128, 256, 512), min_length=5, max_length=5)
    aspect_ratios: tuple[PositiveFloat, ...] = Field((0.5, 1, 2), min_length=1)


class PyramidDetector(Detector):
    settings_type: ClassVar[type[PyramidSettings]]

    def __init__(self, settings: Any, classes: Sequence[str], *, pretrained: bool = False) -> None:
        super().__init__(classes, settings.short_side)
        self.settings, self.clips_boxes = settings, settings.clip_boxes
        self.stages = build_backbone(settings.backbone, pretrained=pretrained)

    @property
    def backbone(self) -> Backbone:
        return self.stages


def settings_type_of(values: Mapping[str, Any]) -> type[PyramidSettings]:
    return ARCHITECTURES[str(values.get("architecture", DEFAULT_ARCHITECTURE))].settings_type


# The settings of whichever architecture they name.
ModelSettings = Annotated[
    SerializeAsAny[PyramidSettings],
    BeforeValidator(
        lambda values: (
            settings_type_of(values).model_validate(values) if isinstance(values, Mapping) else values
        )
    ),
]


def build_detector(
    settings: PyramidSettings, classes: Sequence[str], *, pretrained: bool = False
) -> PyramidDetector:
    return ARCHITECTURES[settings.architecture](settings, classes, pretrained=pretrained)
