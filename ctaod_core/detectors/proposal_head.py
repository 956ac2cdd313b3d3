"""The region proposal network, with a fixed number of proposal slots."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ctaod_core.data.records import Images, Targets
from ctaod_core.detectors import boxes
from ctaod_core.detectors.anchors import cell_anchors, centred_inside, per_anchor, tiled
from ctaod_core.detectors.backbones import PYRAMID_STRIDES
from ctaod_core.detectors.nms import survivors
from ctaod_core.detectors.sampling import assign, draw

_OFFSET_WEIGHTS = (1.0, 1.0)
_NMS_THRESHOLD = 0.7
_MIN_SIDE = 1e-3
_ANCHORS_PER_IMAGE = 256


class AnchorPredictions(NamedTuple):
    """One entry per level; A anchors on that level."""

    anchors: list[Tensor]  # (A, 4)
    logits: list[Tensor]  # (B, A)
    offsets: list[Tensor]  # (B, A, 4)


class ProposalHead(nn.Module):
    cell_anchors: Tensor

    def __init__(
        self,
        channels: int,
        depth: int,
        sizes: Sequence[float],
        aspect_ratios: Sequence[float],
        *,
        exact_anchors: bool = False,
    ) -> None:
        super().__init__()
        self.exact_anchors = exact_anchors
        self.convs = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1) for _ in range(depth))
        self.objectness = nn.Conv2d(channels, len(aspect_ratios), 1)
        self.offsets = nn.Conv2d(channels, 4 * len(aspect_ratios), 1)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                nn.init.normal_(layer.weight, std=0.01)
                nn.init.zeros_(layer.bias)
        corners = cell_anchors(sizes, aspect_ratios)
        self.register_buffer("cell_anchors", corners if exact_anchors else corners.round(), persistent=False)

    @torch.no_grad()
    def forward(self, levels: Sequence[Tensor], images: Images) -> AnchorPredictions:
        """For every anchor. Training learns from a few hundred of them, which `at` computes again."""
        predictions = AnchorPredictions([], [], [])
        for number, level in enumerate(levels):
            for conv in self.convs:
                level = functional.relu(conv(level), inplace=True)
            height, width = level.shape[2:]
            if self.exact_anchors:
                down = across = PYRAMID_STRIDES[number]
            else:
                # Whole pixels from the padded size, as torchvision's weights expect: P6 is not always 64.
                down, across = images.pixels.shape[2] // height, images.pixels.shape[3] // width
            predictions.anchors.append(tiled(self.cell_anchors[number], level, down, across))
            predictions.logits.append(per_anchor(self.objectness(level), 1)[..., 0])
            predictions.offsets.append(per_anchor(self.offsets(level), 4))
        return predictions

    def at(self, levels: Sequence[Tensor], chosen: Tensor) -> tuple[Tensor, Tensor]:
        """Logits (B, S) and offsets (B, S, 4) of the anchors `chosen` (B, S), from the cells around each."""
        per_cell = self.objectness.out_channels
        cell, shape = chosen // per_cell, chosen % per_cell
        start, height, width, passed = *(torch.zeros_like(cell) for _ in range(3)), 0
        for level in levels:
            start, height, width = (
                torch.where(cell >= passed, own, other)
                for own, other in zip((passed, *level.shape[2:]), (start, height, width), strict=True)
            )
            passed += level.shape[2] * level.shape[3]
        cell, start, height, width = (each[..., None, None] for each in (cell, start, height, width))
        steps = torch.arange(-len(self.convs), len(self.convs) + 1, device=chosen.device)
        rows, columns = (cell - start) // width + steps[:, None], (cell - start) % width + steps
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)  # (B, S, side, side)
        table = torch.cat([per_anchor(level, level.shape[1]) for level in levels], 1)
        first_row = torch.arange(len(table), device=chosen.device)[:, None, None, None] * passed
        around = functional.embedding(
            first_row + start + (rows * width + columns) * inside, table.flatten(0, 1)
        )
        patches, inside = around.flatten(0, 1).permute(0, 3, 1, 2), inside.flatten(0, 1)[:, None]
        convs: list[Any] = list(self.convs)
        for conv in convs:
            # Beyond the map's edge, every convolution reads zeros.
            patches = functional.relu(functional.conv2d(patches * inside, conv.weight, conv.bias))
            inside = inside[:, :, 1:-1, 1:-1]
        logits = self.objectness(patches).view(*chosen.shape, per_cell).gather(2, shape[..., None])
        offsets = self.offsets(patches).view(*chosen.shape, per_cell, 4)
        return logits[..., 0].float(), offsets.take_along_dim(shape[..., None, None], 2)[:, :, 0].float()


@torch.no_grad()
def propose(
    predictions: AnchorPredictions, images: Images, count: int, *, clipped: bool
) -> tuple[Tensor, Tensor]:
    """The best `count` proposals (B, count, 4) of the best `count` anchors per level, and which are valid."""
    level_boxes, level_scores = [], []
    for anchors, logits, offsets in zip(*predictions, strict=True):
        scores, index = logits.float().topk(min(count, logits.shape[1]))
        moved = boxes.decode(boxes.pick(offsets, index).float(), anchors[index], _OFFSET_WEIGHTS)
        spare = count - index.shape[1]
        level_boxes.append(functional.pad(moved, (0, 0, 0, spare)))
        level_scores.append(functional.pad(scores, (0, spare)))

    candidates, scores = torch.stack(level_boxes, 1), torch.stack(level_scores, 1)  # (B, levels, count, ...)
    in_image = boxes.clip(candidates.flatten(1, 2), images.extent()).view_as(candidates)
    candidates, usable = (
        in_image if clipped else candidates,
        (boxes.sides(in_image) >= _MIN_SIDE).all(-1).flatten(0, 1),
    )
    keep = survivors(
        candidates.flatten(0, 1), torch.zeros_like(usable, dtype=torch.int64), usable, _NMS_THRESHOLD
    )
    scores, index = torch.where(keep.view_as(scores), scores, -torch.inf).flatten(1).topk(count)
    valid = scores > -torch.inf
    return torch.where(valid[..., None], boxes.pick(candidates.flatten(1, 2), index), 0), valid


def proposal_losses(
    head: ProposalHead, levels: Sequence[Tensor], anchors: Tensor, images: Images, targets: Targets
) -> dict[str, Tensor]:
    """Each (B,). Anchors centred on padding are not used."""
    inside = centred_inside(anchors, images)
    assignment = assign(anchors[None], inside, targets, low=0.3, high=0.7, rescue=True)
    sample = draw(assignment, targets.seeds, _ANCHORS_PER_IMAGE, positive_share=0.5)

    logits, offsets = head.at(levels, sample.chosen)
    matched = boxes.pick(targets.xyxy, boxes.pick(assignment.target, sample.chosen))
    wanted = boxes.encode(matched, anchors[sample.chosen], _OFFSET_WEIGHTS)
    objectness = functional.binary_cross_entropy_with_logits(
        logits, sample.positive.float(), reduction="none"
    )
    regression = functional.smooth_l1_loss(offsets, wanted, beta=1 / 9, reduction="none").sum(-1)
    return {
        "proposal_objectness": (objectness * sample.shares()).sum(1),
        "proposal_box": (regression * sample.positive * sample.shares()).sum(1),
    }
