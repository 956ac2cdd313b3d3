"""The settings of a training run. The defaults suit Faster R-CNN R50-FPN on COCO."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from ctaod_core.runtime import Precision
from ctaod_core.settings import Seed, Settings


class TrainingSettings(Settings):
    steps: PositiveInt = 90_000
    batch_size: PositiveInt = 16  # over all workers
    optimizer: Literal["sgd", "adamw"] = "sgd"
    lr: PositiveFloat = 0.02
    backbone_lr_factor: PositiveFloat = 1.0
    weight_decay: float = Field(1e-4, ge=0)
    warmup_steps: int = Field(1000, ge=0)  # linear; a cosine decay to zero follows
    clip_norm: PositiveFloat = 10.0
    pretrained: bool = True  # start the backbone from ImageNet weights
    frozen_stages: int = Field(0, ge=0, le=4)  # the stem counts as the first
    short_sides: tuple[PositiveInt, PositiveInt] | None = None  # drawn per image; default: the detector's
    long_side: PositiveInt | None = None  # its cap; default: 5/3 of each image's short side
    crop: tuple[PositiveInt, PositiveInt] | None = None  # largest height and width kept after resizing
    precision: Precision = "auto"
    seed: Seed = 0

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.short_sides and self.short_sides[0] > self.short_sides[1]:
            raise ValueError("short_sides is [smallest, largest]")
        return self
