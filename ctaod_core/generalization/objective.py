"""What every training objective is: a change to plain training at one or more of five points."""

from enum import IntEnum
from typing import Any, ClassVar, NamedTuple

from numpy.random import Generator
from PIL import Image
from torch import Tensor, nn

from ctaod_core.data.records import DetectorOutput, Images, Targets
from ctaod_core.detectors.base import Detector
from ctaod_core.settings import Settings
from ctaod_core.training.settings import TrainingSettings

Signals = dict[str, Tensor]  # averaged over the training; the scalars are also plotted along it


class Batch(NamedTuple):
    """This worker's share of a step's images."""

    images: Images
    targets: Targets
    step: Tensor  # () int64, from 0


class Turn(IntEnum):
    """The order in which objectives revise a batch's losses."""

    REPLACES_LOSSES = 0
    WEIGHS_LOSSES = 1
    ADDS_LOSSES = 2


class Objective(nn.Module):
    """Its parameters are trained with the detector's, its buffers are resumed, and neither is exported.

    Whatever is random follows from `batch.targets.seeds`, so that any number of workers draws the same.
    """

    settings_type: ClassVar[type[Settings]] = Settings
    turn: ClassVar[Turn] = Turn.REPLACES_LOSSES

    def __init__(self, detector: Any, settings: Any, training: TrainingSettings) -> None:
        """Raises `InputError` for a detector that it would leave as plain training does."""
        super().__init__()
        self.settings = settings

    def gathers(self, share: int) -> bool:
        """Whether it reads from the other workers, when each holds so many images of a batch."""
        return False

    def augmented(self, image: Image.Image, random: Generator) -> Image.Image:
        """In a loader thread. Nothing in the image may move."""
        return image

    def before_forward(self, batch: Batch) -> None:
        """For objectives that act inside the detector."""

    def revised(self, detector: Any, batch: Batch, output: DetectorOutput) -> tuple[DetectorOutput, Signals]:
        """The output with other losses. A second call for the same step must give the same."""
        return output, {}

    def after_step(self, detector: Detector, done: int) -> None:
        """After the optimizer has moved the weights."""

    def exported(self, weights: dict[str, Tensor], done: int) -> dict[str, Tensor]:
        """The detector's state dict, as it is scored and saved."""
        return weights
