"""JiGen (Carlucci et al., arXiv 1903.06864): the backbone also learns how an image's tiles were shuffled.

Shuffling would break the boxes, so the puzzle is a small copy beside the image that the detector sees.
"""

from typing import Any

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional

from ctaod_core import seeded
from ctaod_core.data.records import DetectorOutput, Images
from ctaod_core.detectors.precision import Float32Linear
from ctaod_core.generalization.objective import Batch, Objective, Signals, Turn
from ctaod_core.generalization.objectives import OBJECTIVES
from ctaod_core.settings import Settings
from ctaod_core.training.settings import TrainingSettings

_SIDE = 3
_TILES = _SIDE**2
_CANDIDATE_ORDERS = 5000
_PUZZLE = seeded.salt("jigen")


class JigenSettings(Settings):
    jigsaw_weight: PositiveFloat = 0.7
    permutations: int = Field(30, ge=1, le=1000)
    unshuffled: float = Field(0.9, ge=0, lt=1)  # the share of puzzles that are in order
    grey_tiles: float = Field(0.1, ge=0, le=1)
    tile: int = Field(64, ge=32, le=512, multiple_of=32)  # pixels


def distant_orders(count: int) -> Tensor:
    """(count + 1, 9): the tiles in order, and then each order the furthest in Hamming distance from those."""
    candidates = np.random.default_rng(0).permuted(np.tile(np.arange(_TILES), (_CANDIDATE_ORDERS, 1)), axis=1)
    chosen, distance = [np.arange(_TILES)], np.full(len(candidates), _TILES)
    for _ in range(count):
        distance = np.minimum(distance, (candidates != chosen[-1]).sum(1))
        chosen.append(candidates[distance.argmax()])
    return torch.from_numpy(np.stack(chosen))


@OBJECTIVES.register("jigen")
class Jigen(Objective):
    settings_type = JigenSettings
    turn = Turn.ADDS_LOSSES
    orders: Tensor

    def __init__(self, detector: Any, settings: JigenSettings, training: TrainingSettings) -> None:
        super().__init__(detector, settings, training)
        self.register_buffer("orders", distant_orders(settings.permutations), persistent=False)
        self.classifier = Float32Linear(detector.backbone.channels[-1], len(self.orders))
        nn.init.zeros_(self.classifier.weight)
        nn.init.zeros_(self.classifier.bias)

    def revised(self, detector: Any, batch: Batch, output: DetectorOutput) -> tuple[DetectorOutput, Signals]:
        puzzles, answers = self.puzzles(batch.images, batch.targets.seeds)
        logits = self.classifier(detector.backbone(detector.normalised(puzzles))[-1].mean((2, 3)))
        loss = self.settings.jigsaw_weight * functional.cross_entropy(logits, answers, reduction="none")
        solved = (logits.argmax(-1) == answers).float().mean()
        return output._replace(image_losses={**output.image_losses, "jigsaw": loss}), {
            "jigsaw_accuracy": solved
        }

    def puzzles(self, images: Images, seeds: Tensor) -> tuple[Images, Tensor]:
        """Each image without its padding, squeezed into a square and shuffled; and its order's number."""
        settings, side, count = self.settings, _SIDE * self.settings.tile, len(seeds)
        draws = seeded.uniform(seeds + _PUZZLE, 2 + _TILES)
        answers = (1 + (draws[:, 0] * settings.permutations).long()) * (draws[:, 1] >= settings.unshuffled)
        centres = (torch.arange(side, device=seeds.device) + 0.5) / side
        rows, columns = (centres * images.sizes[..., None]).long().unbind(1)  # (B, side)
        each = torch.arange(count, device=seeds.device)[:, None]
        square = images.pixels.permute(0, 2, 3, 1)[each[..., None], rows[..., None], columns[:, None]]
        tiles = (
            square.view(count, _SIDE, settings.tile, _SIDE, settings.tile, 3).transpose(2, 3).flatten(1, 2)
        )
        grey = tiles.float().mean(-1, keepdim=True).to(tiles.dtype)
        tiles = torch.where((draws[:, 2:] < settings.grey_tiles)[..., None, None, None], grey, tiles)
        shuffled = tiles[each, self.orders[answers]].unflatten(1, (_SIDE, _SIDE)).transpose(2, 3)
        pixels = shuffled.reshape(count, side, side, 3).permute(0, 3, 1, 2)
        return Images(pixels, torch.full_like(images.sizes, side)), answers
