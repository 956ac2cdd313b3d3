"""Cascade R-CNN (Cai and Vasconcelos, arXiv 1712.00726): two more heads, each stricter than the last."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor, nn

from ctaod_core.data.records import Detections, Images, Regions, Targets
from ctaod_core.detectors import ARCHITECTURES, boxes
from ctaod_core.detectors.box_head import LEAST_OVERLAP, OFFSET_WEIGHTS, box_losses, labelled_regions
from ctaod_core.detectors.faster_rcnn import FasterRcnn, FasterRcnnSettings, Proposed
from ctaod_core.detectors.final_boxes import final_boxes
from ctaod_core.detectors.sampling import assign, shares_of

# Of each head: the least IoU of a positive, the weights of its offsets, and the weight of its loss.
_HEADS = ((LEAST_OVERLAP, OFFSET_WEIGHTS, 1.0), (0.6, (20.0, 10.0), 0.5), (0.7, (30.0, 15.0), 0.25))


class CascadeRcnnSettings(FasterRcnnSettings):
    architecture: Literal["cascade-rcnn"] = "cascade-rcnn"  # type: ignore[assignment]


@ARCHITECTURES.register("cascade-rcnn")
class CascadeRcnn(FasterRcnn):
    settings_type = CascadeRcnnSettings
    predicts_once = False

    def __init__(
        self, settings: CascadeRcnnSettings, classes: Sequence[str], *, pretrained: bool = False
    ) -> None:
        super().__init__(settings, classes, pretrained=pretrained)
        self.later_heads = nn.ModuleList(self.new_head() for _ in _HEADS[1:])
        self.finish_building()

    def head_outputs(self) -> tuple[int, int]:
        return len(self.classes) + 1, 1

    def decide(self, proposed: Proposed, targets: Targets | None) -> tuple[Regions, dict[str, Tensor]]:
        regions, losses = super().decide(proposed, targets)
        # Adaptation reads the first head's features alone.
        levels = proposed.levels if targets is not None else [level.detach() for level in proposed.levels]
        total = regions.probabilities
        for number, head in enumerate(self.later_heads):
            xyxy = boxes.decode(regions.regression[:, :, 0], regions.xyxy, _HEADS[number][1])
            xyxy = boxes.clip(xyxy, proposed.images.extent()) if self.clips_boxes else xyxy
            logits, offsets = head(self.grids(levels, xyxy))
            regions, total = (
                regions._replace(xyxy=xyxy, regression=offsets.detach()),
                total + self.probabilities(logits.detach()),
            )
            if targets is not None:
                overlap, weights, loss_weight = _HEADS[number + 1]
                target, positive, negative = assign(xyxy, regions.valid, targets, low=overlap, high=overlap)
                shares = shares_of(positive | negative)
                wanted = labelled_regions(xyxy, shares, positive, target, targets, len(self.classes), weights)
                own = box_losses(logits, offsets, wanted, binary=self.is_binary)
                losses = {name: losses[name] + loss_weight * own[name] for name in own}
        return regions._replace(probabilities=total / len(_HEADS)), losses

    def detect(self, images: Images, regions: Regions) -> Detections:
        return final_boxes(images, regions, self.settings, _HEADS[-1][1])
