"""Region-aware proposal reweighting (Zhang et al., arXiv 2203.14387)."""

from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from ctaod_core import seeded
from ctaod_core.data.records import DetectorOutput, Targets, TrainingRegions
from ctaod_core.detectors import boxes
from ctaod_core.detectors.faster_rcnn import FasterRcnn
from ctaod_core.errors import InputError
from ctaod_core.generalization.clustering import balanced, k_means
from ctaod_core.generalization.decorrelation import DecorrelationSettings, learn_weights, weight_signals
from ctaod_core.generalization.objective import Batch, Objective, Signals, Turn
from ctaod_core.generalization.objectives import OBJECTIVES
from ctaod_core.generalization.workers import own_rows, whole_batch
from ctaod_core.training.settings import TrainingSettings

_STARTS = seeded.salt("k-means")
_BOX = 4
_BINS, _BIN_WIDTH = 20, 0.2
WEIGHT_EDGES = [
    round(n * _BIN_WIDTH, 1) for n in range(_BINS + 1)
]  # the last bin holds all larger weights too


class RaptSettings(DecorrelationSettings):
    clusters: int = Field(4, ge=1, le=1024)
    kmeans_steps: int = Field(5, ge=0, le=100)
    # Time and memory grow with the square of the regions that are weighed together.
    group_regions: PositiveInt = Field(1024, le=16384)


@OBJECTIVES.register("rapt")
class Rapt(Objective):
    settings_type = RaptSettings
    turn = Turn.WEIGHS_LOSSES

    def __init__(self, detector: Any, settings: RaptSettings, training: TrainingSettings) -> None:
        super().__init__(detector, settings, training)
        if not isinstance(detector, FasterRcnn):
            raise InputError("rapt weighs proposals, and this detector has none")
        fitting = max(settings.group_regions // detector.settings.training_regions, 1)
        self._group = max(n for n in range(1, fitting + 1) if training.batch_size % n == 0)  # images

    def gathers(self, share: int) -> bool:
        """A group that spans workers is weighed whole by each of them."""
        return share % self._group > 0

    def revised(self, detector: Any, batch: Batch, output: DetectorOutput) -> tuple[DetectorOutput, Signals]:
        with torch.no_grad(), torch.autocast(batch.step.device.type, enabled=False):
            weights, signals = self.weights(batch, output)
        losses = {name: loss * weights for name, loss in output.region_losses.items()}
        return output._replace(region_losses=losses), signals

    def weights(self, batch: Batch, output: DetectorOutput) -> tuple[Tensor, Signals]:
        """(B, R)."""
        assert output.second_stage is not None
        (regions, grids), settings, group = output.second_stage, self.settings, self._group
        images, slots, side, _, channels = grids.shape
        visible = visibility(regions, batch.targets, side)
        described = [
            regions.xyxy / batch.images.extent()[:, None],
            visible_mean(grids, visible),
            visible.flatten(2),
            (regions.shares > 0)[..., None],
        ]
        table, seeds, own = torch.cat(described, -1), batch.targets.seeds, slice(0, images)
        if self.gathers(images):
            own = own_rows(images)
            wanted = slice(own.start // group * group, -(-own.stop // group) * group)
            table, seeds = whole_batch(table)[wanted], whole_batch(seeds)[wanted]
            own = slice(own.start - wanted.start, own.stop - wanted.start)
        *blocks, filled = (
            table.unflatten(0, (-1, group)).flatten(1, 2).split([_BOX, channels, side**2, 1], -1)
        )
        valid, seeds = filled[..., 0] > 0, seeds[::group]

        points = torch.cat([balanced(block, valid) for block in blocks], -1)
        noise = seeded.uniform(seeds + _STARTS, group * slots)
        members = k_means(points, valid, noise, settings.clusters, settings.kmeans_steps)
        learnt = learn_weights(blocks[1], members, seeds, settings)
        bins = (learnt.values / _BIN_WIDTH).floor().clamp(max=_BINS - 1)[..., None]
        counts = ((bins == torch.arange(_BINS, device=bins.device)) & valid[..., None]).sum((0, 1))
        signals = weight_signals(learnt.values, valid, learnt) | {
            "weight_shares": counts / valid.sum().clamp(min=1)
        }
        return learnt.values.view(-1, slots)[own], signals


def visibility(regions: TrainingRegions, targets: Targets, side: int) -> Tensor:
    """(B, R, side, side) bool: the bins whose centre, or the object's point nearest to it, is visible.

    Background is visible everywhere, and so is an object without a visible box of its own.
    """
    whole, seen = (boxes.pick(each, regions.target)[..., None] for each in (targets.xyxy, targets.visible))
    steps = (torch.arange(side, device=whole.device) + 0.5) / side
    centres = regions.xyxy[..., :2, None] + boxes.sides(regions.xyxy)[..., None] * steps  # (B, R, 2, side)
    nearest = centres.clamp(whole[:, :, :2], whole[:, :, 2:])
    columns, rows = ((seen[:, :, :2] <= nearest) & (nearest <= seen[:, :, 2:])).unbind(2)
    return rows[..., None] & columns[:, :, None] | ~regions.positive[..., None, None]


def visible_mean(grids: Tensor, visible: Tensor) -> Tensor:
    """Equation 1: (B, R, C). A region with no visible bin is pooled whole."""
    counted = visible.flatten(2)
    counted = (counted | ~counted.any(-1, keepdim=True)).to(grids.dtype)
    return ((counted / counted.sum(-1, keepdim=True))[:, :, None] @ grids.flatten(2, 3))[:, :, 0]
