"""The baseline's detectors: torchvision's Faster R-CNN and transformers' DETR, as their manuals use them."""

import copy
import io
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torchvision
from PIL import Image
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.ops import FeaturePyramidNetwork, FrozenBatchNorm2d, MultiScaleRoIAlign
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool
from torchvision.transforms.functional import pil_to_tensor

from ctaod_core.detectors.faster_rcnn import FasterRcnn
from ctaod_core.detectors.loading import load_detector, locate_weights

Boxes = list[dict[str, Tensor]]  # of each image: `boxes` in its own pixels, `labels` from 0, and `scores`

_RENAMES = {
    r"^pyramid\.lateral": "backbone.fpn.inner_blocks",
    r"^pyramid\.output": "backbone.fpn.layer_blocks",
    r"^proposal_head\.convs\.0": "rpn.head.conv.0.0",
    r"^proposal_head\.objectness": "rpn.head.cls_logits",
    r"^proposal_head\.offsets": "rpn.head.bbox_pred",
    r"^box_head\.linears\.0": "roi_heads.box_head.fc6",
    r"^box_head\.linears\.1": "roi_heads.box_head.fc7",
    r"^box_head\.classifier": "roi_heads.box_predictor.cls_score",
    r"^box_head\.regressor": "roi_heads.box_predictor.bbox_pred",
}


class Seen(NamedTuple):
    """What feature alignment reads of a forward pass."""

    maps: list[Tensor]  # (B, C, h, w)
    sizes: list[tuple[int, int]]  # of the resized images
    strides: list[int]
    features: Tensor  # (regions, D)
    probabilities: Tensor  # (regions, K + 1), background last


class Stock(ABC):
    model: Any
    body: nn.Module

    @abstractmethod
    def run(self, images: list[Tensor]) -> tuple[Boxes, Seen]:
        """From decoded images, each (3, H, W) uint8 on the model's device."""


def load_stock(name: str, short_side: int) -> Stock:
    ours = load_detector(name)
    return StockFasterRcnn(ours, short_side) if isinstance(ours, FasterRcnn) else StockDetr(name, short_side)


def decoded(encoded: Sequence[bytes]) -> list[Tensor]:
    return [pil_to_tensor(Image.open(io.BytesIO(each)).convert("RGB")) for each in encoded]


class _WithPyramid(nn.Module):
    def __init__(self, body: nn.Module, widths: list[int], channels: int) -> None:
        super().__init__()
        self.body, self.out_channels = body, channels
        self.fpn = FeaturePyramidNetwork(widths, channels, LastLevelMaxPool())

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        stages = self.body(pixels)
        named = stages if isinstance(stages, dict) else {str(n): stage for n, stage in enumerate(stages)}
        return dict(self.fpn(named))


class StockFasterRcnn(Stock):
    def __init__(self, ours: FasterRcnn, short_side: int) -> None:
        """With the weights of `ours`. torchvision has no Swin for detection, so that one is timm's."""
        settings, classes = ours.settings, len(ours.classes) + 1
        self.body = copy.deepcopy(ours.backbone)
        if settings.backbone in ("resnet18", "resnet50"):
            resnet = torchvision.models.get_model(settings.backbone, norm_layer=FrozenBatchNorm2d)
            self.body = detection.backbone_utils.IntermediateLayerGetter(
                resnet, {f"layer{n + 1}": str(n) for n in range(4)}
            )
            self.body.load_state_dict(ours.backbone.body.state_dict())
        self.model = detection.FasterRCNN(
            _WithPyramid(self.body, ours.backbone.channels, settings.pyramid_channels),
            min_size=short_side,
            max_size=short_side * 5 // 3,
            rpn_anchor_generator=detection.rpn.AnchorGenerator(
                [(size,) for size in settings.anchor_sizes], [settings.aspect_ratios] * 5
            ),
            rpn_pre_nms_top_n_test=settings.proposals,
            rpn_post_nms_top_n_test=settings.proposals,
            box_roi_pool=MultiScaleRoIAlign(list("0123"), 7, 2, canonical_scale=settings.canonical_size),
            box_head=detection.faster_rcnn.TwoMLPHead(
                settings.pyramid_channels * 49, settings.head_widths[0]
            ),
            box_predictor=detection.faster_rcnn.FastRCNNPredictor(settings.head_widths[0], classes),
        ).eval()
        body = {f"backbone.body.{name}": weight for name, weight in self.body.state_dict().items()}
        self.model.load_state_dict(body | _head_weights(ours))
        self._outputs: dict[str, Any] = {}
        for name in ("transform", "backbone", "roi_heads.box_head.fc7", "roi_heads.box_predictor.cls_score"):
            self.model.get_submodule(name).register_forward_hook(
                lambda module, inputs, output, name=name: self._outputs.update({name: output})
            )

    def run(self, images: list[Tensor]) -> tuple[Boxes, Seen]:
        found = self.model([image / 255 for image in images])
        (batch, _), maps, features, logits = self._outputs.values()
        self._outputs = {}
        probabilities = logits.detach().float().softmax(-1).roll(-1, -1)
        seen = Seen(list(maps.values()), batch.image_sizes, [4, 8, 16, 32, 64], features, probabilities)
        return [{**each, "labels": each["labels"] - 1} for each in found], seen


def _head_weights(ours: FasterRcnn) -> dict[str, Tensor]:
    """torchvision flattens a region channels first, and gives the background the first class and a box."""
    weights: dict[str, Tensor] = {}
    for name, weight in ours.state_dict().items():
        if name == "box_head.linears.0.weight":
            weight = weight.unflatten(1, (49, -1)).transpose(1, 2).flatten(1)
        elif name.startswith("box_head.classifier"):
            weight = weight.roll(1, 0)
        elif name.startswith("box_head.regressor"):
            weight = torch.cat([weight[:4], weight])
        weights |= {re.sub(old, new, name): weight for old, new in _RENAMES.items() if re.match(old, name)}
    return weights


class StockDetr(Stock):
    def __init__(self, name: str, short_side: int) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.model = transformers.DetrForObjectDetection.from_pretrained(locate_weights(name)).eval()
        self.body = self.model.model.backbone.model
        self._processor: Any = transformers.DetrImageProcessor(
            size={"shortest_edge": short_side, "longest_edge": short_side * 5 // 3}
        )
        self._stages: list[Any] = []
        self.body.register_forward_hook(lambda module, inputs, output: self._stages.append(output))

    def run(self, images: list[Tensor]) -> tuple[Boxes, Seen]:
        batch = self._processor(images=images, return_tensors="pt").to(images[0].device)
        output = self.model(**batch)
        output.logits, output.pred_boxes = output.logits.float(), output.pred_boxes.float()
        found = self._processor.post_process_object_detection(output, 0, [each.shape[1:] for each in images])
        stages = self._stages.pop()
        maps = list(stages["feature_maps"] if isinstance(stages, dict) else stages)
        maps.append(output.encoder_last_hidden_state.transpose(1, 2).unflatten(2, maps[-1].shape[2:]))
        sizes = [(int(mask[:, 0].sum()), int(mask[0].sum())) for mask in batch["pixel_mask"]]
        features, logits = output.last_hidden_state.flatten(0, 1), output.logits.detach().flatten(0, 1)
        return found, Seen(maps, sizes, [4, 8, 16, 32, 32], features, logits.softmax(-1))
