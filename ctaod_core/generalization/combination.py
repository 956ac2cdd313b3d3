"""Any set of objectives on one detector: how configs name them, and the losses that they give."""

from collections.abc import Mapping
from typing import Annotated, Any

from numpy.random import Generator
from PIL import Image
from pydantic import BeforeValidator, SerializeAsAny
from torch import Tensor, nn

from ctaod_core.detectors.base import Detector
from ctaod_core.generalization.objective import Batch, Objective, Signals
from ctaod_core.generalization.objectives import OBJECTIVES
from ctaod_core.generalization.objectives.plain import PLAIN
from ctaod_core.settings import Settings, parse_settings
from ctaod_core.training.settings import TrainingSettings


def parse_objectives(value: Any) -> dict[str, Settings]:
    """From `rapt+corruption`, a list of names, or a mapping from names to their settings."""
    if isinstance(value, str):
        value = value.replace(",", "+").split("+")
    if isinstance(value, list | tuple) and all(isinstance(name, str) for name in value):
        value = dict.fromkeys(value)
    if not isinstance(value, Mapping | None):
        raise ValueError("write objectives as names, or as a mapping from each name to its settings")
    named = {str(name).strip().lower(): own for name, own in (value or {}).items()}
    parsed = {name: parse_settings(OBJECTIVES[name].settings_type, named[name] or {}, name) for name in named}
    # One spelling for each combination, since it names a stored model.
    return {name: parsed[name] for name in sorted(parsed) if name != PLAIN}


Objectives = Annotated[dict[str, SerializeAsAny[Settings]], BeforeValidator(parse_objectives)]


class Combination(nn.Module):
    """Maps a batch to named losses. The loop owns optimizer, precision and DDP."""

    def __init__(
        self, detector: Detector, objectives: Mapping[str, Settings], training: TrainingSettings
    ) -> None:
        super().__init__()
        self.detector = detector
        self._in_turn: list[Objective] = sorted(
            (OBJECTIVES[name](detector, settings, training) for name, settings in objectives.items()),
            key=lambda objective: objective.turn,
        )
        self.objectives = nn.ModuleList(self._in_turn)

    def gathers(self, share: int) -> bool:
        return any(objective.gathers(share) for objective in self._in_turn)

    def augmented(self, image: Image.Image, random: Generator) -> Image.Image:
        for objective in self._in_turn:
            image = objective.augmented(image, random)
        return image

    def forward(self, batch: Batch) -> tuple[dict[str, Tensor], Signals]:
        for objective in self._in_turn:
            objective.before_forward(batch)
        output, signals = self.detector(batch.images, batch.targets), {}
        for objective in self._in_turn:
            output, own = objective.revised(self.detector, batch, output)
            signals.update(own)
        return output.mean_losses(), signals

    def after_step(self, done: int) -> None:
        for objective in self._in_turn:
            objective.after_step(self.detector, done)

    def exported(self, done: int) -> dict[str, Tensor]:
        weights = dict(self.detector.state_dict())
        for objective in self._in_turn:
            weights = objective.exported(weights, done)
        return weights
