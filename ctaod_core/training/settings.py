"""The settings of a training run. The defaults suit Faster R-CNN R50-FPN on COCO."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from ctaod_core.errors import unknown_name
from ctaod_core.runtime import Precision
from ctaod_core.settings import Seed, Settings

_PRESETS: dict[str, dict[str, Any]] = {
    # Section 4.1 of Zhang et al.: 20 epochs of 30,000 steps, with decays after the 14th and the 18th.
    "rapt-paper": {
        "steps": 600_000,
        "batch_size": 16,
        "optimizer": "sgd",
        "lr": 0.02,
        "schedule": "steps",
        "decay_at": (0.7, 0.9),
        "short_sides": (1024, 1024),
        "long_side": 1792,
        "sampling": "equal",
        "scored_checkpoints": 20,
    },
}


class TrainingSettings(Settings):
    steps: PositiveInt = 90_000
    batch_size: PositiveInt = 16  # over all workers
    optimizer: Literal["sgd", "adamw"] = "sgd"
    lr: PositiveFloat = 0.02
    backbone_lr_factor: PositiveFloat = 1.0
    weight_decay: float = Field(1e-4, ge=0)
    warmup_steps: int = Field(1000, ge=0)  # linear
    schedule: Literal["cosine", "steps", "constant"] = "cosine"
    decay_at: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = (
        0.7,
        0.9,
    )  # `steps` divides the rate by 10 there
    sampling: Literal["proportional", "equal"] = "proportional"  # each dataset's share of the images
    scored_checkpoints: int = Field(1, ge=1, le=1000)  # evenly spaced; the best on held-out images is kept
    clip_norm: PositiveFloat = 10.0
    pretrained: bool = True  # start the backbone from its published weights
    frozen_stages: int = Field(0, ge=0, le=5)  # the stem counts as the first
    short_sides: tuple[PositiveInt, PositiveInt] | None = None  # drawn per image; default: the detector's
    long_side: PositiveInt | None = None  # its cap; default: 5/3 of each image's short side
    crop: tuple[PositiveInt, PositiveInt] | None = None  # largest height and width kept after resizing
    precision: Precision = "auto"
    seed: Seed = 0

    @model_validator(mode="wrap")
    @classmethod
    def _apply_preset(cls, values: Any, validate: Any) -> Any:
        """`preset` is only a way to write settings, so it is not kept."""
        if isinstance(values, Mapping) and "preset" in values:
            own = dict(values)
            if (name := str(own.pop("preset"))) not in _PRESETS:
                raise unknown_name("preset", name, _PRESETS)
            values = _PRESETS[name] | own
        return validate(values)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.short_sides and self.short_sides[0] > self.short_sides[1]:
            raise ValueError("short_sides is [smallest, largest]")
        return self
