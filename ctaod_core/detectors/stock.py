"""Other libraries' models, run by their own code. They detect, but show no losses or object features."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from torchvision.models.detection.image_list import ImageList

from ctaod_core.data.records import Detections, DetectorOutput, Images, Regions, Targets
from ctaod_core.detectors import boxes
from ctaod_core.detectors.base import Detector
from ctaod_core.detectors.precision import can_fold
from ctaod_core.errors import InputError

# By `model_type`. These are trained on images that are stretched to a square, and not normalised.
_REAL_TIME = ("rt_detr", "rt_detr_v2", "d_fine")
DETR_FAMILY = (*_REAL_TIME, "conditional_detr", "dab-detr", "deformable_detr")
_REAL_TIME_SIDE, _DETR_SIDE, _DETR_BOXES = 640, 800, 100


class _Rounded(nn.Module):
    """Computes in the type of its weights, and gives fp32: stock heads would decode boxes in bf16."""

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, pixels: Tensor, *others: Tensor) -> Any:
        is_rounded = any(each.dtype == torch.bfloat16 for each in self.body.parameters())
        with torch.autocast(pixels.device.type, torch.bfloat16, enabled=is_rounded):
            maps = self.body(pixels, *others)
        return tree_map_only(Tensor, lambda each: each.float() if each.is_floating_point() else each, maps)


class StockDetector(Detector):
    """It takes `stock` over. Its regions are the final boxes, with score and label as their `regression`."""

    shows_losses = False
    waits_for_device = True

    def __init__(self, stock: Any, holder: Any, classes: tuple[str, ...], short_side: int) -> None:
        """`holder` is the part of `stock` that has the backbone."""
        super().__init__(classes, short_side)
        holder.backbone = _Rounded(holder.backbone)
        self.stock = stock.float()
        self.eval()

    @property
    def backbone(self) -> nn.Module:
        return next(each for each in self.stock.modules() if isinstance(each, _Rounded))

    @property
    def optimised_part(self) -> nn.Module:
        return self.backbone

    def run_backbone(self, images: Images) -> None:
        self(images)

    @abstractmethod
    def final_boxes(self, images: Images) -> tuple[Tensor, Tensor, Tensor]:
        """(B, N, 4) corners, (B, N) scores with 0 in empty slots, and (B, N) labels."""

    def forward(self, images: Images, targets: Targets | None = None) -> DetectorOutput:
        if targets is not None:
            raise self._refusal()
        with torch.autocast(images.pixels.device.type, enabled=False):
            xyxy, scores, labels = self.final_boxes(images)
        own = functional.one_hot(labels, len(self.classes)) * scores[..., None]
        probabilities = torch.cat([own, 1 - scores[..., None]], -1)
        regions = Regions(xyxy, xyxy[..., :0], probabilities, torch.stack([scores, labels], -1), scores > 0)
        return DetectorOutput([], regions, {}, {})

    def detect(self, images: Images, regions: Regions) -> Detections:
        scores, labels = regions.regression.unbind(-1)
        return Detections(regions.xyxy, labels.long(), scores, regions.valid)

    def object_features(
        self, images: Images, output: DetectorOutput, targets: Targets
    ) -> tuple[Tensor, Tensor]:
        raise self._refusal()

    def _refusal(self) -> InputError:
        return InputError(
            f"a {type(self.stock).__name__} shows no losses or object features; adapt it with `equalise`"
        )


class StockDetr(StockDetector):
    """One of `DETR_FAMILY`, with the preprocessing that its published models have."""

    def __init__(self, stock: Any) -> None:
        config, self.is_square = stock.config, stock.config.model_type in _REAL_TIME
        classes = tuple(config.id2label[label] for label in range(config.num_labels))
        super().__init__(stock, stock.model, classes, _REAL_TIME_SIDE if self.is_square else _DETR_SIDE)
        if self.is_square:
            self.pixel_mean.zero_()
            self.pixel_std.fill_(255)

    def final_boxes(self, images: Images) -> tuple[Tensor, Tensor, Tensor]:
        pixels = self.normalised(images)
        mask = images.mask(pixels.shape[2], pixels.shape[3], 1)[:, 0]
        if self.is_square and not mask.all():  # these models ignore the mask
            raise InputError(f"the short side of a {type(self.stock).__name__} must be a multiple of 32")
        output = self.stock(pixels, mask.long())
        pairs = output.logits.sigmoid().flatten(1).nan_to_num()  # (B, queries * K)
        scores, best = pairs.topk(
            min(output.logits.shape[1] if self.is_square else _DETR_BOXES, len(pairs.T))
        )
        xyxy = boxes.from_centres(output.pred_boxes) * images.extent()[:, None]
        return boxes.pick(xyxy, best // len(self.classes)), scores, best % len(self.classes)


class _AsGiven(nn.Module):
    """In place of torchvision's transform: the images are resized and normalised already."""

    def __init__(self, transform: Any) -> None:
        super().__init__()
        self._padded = transform.batch_images

    def forward(self, images: list[Tensor], targets: None) -> tuple[ImageList, None]:
        pixels = self._padded(images).contiguous(memory_format=torch.channels_last)
        return ImageList(pixels, [image.shape[1:] for image in images]), None

    def postprocess(self, detections: Any, *sizes: Any) -> Any:
        return detections


class StockTorchvision(StockDetector):
    """A Faster R-CNN, RetinaNet or FCOS. Label 0 is the background, and is not among `classes`."""

    def __init__(self, stock: Any, classes: tuple[str, ...]) -> None:
        super().__init__(stock, stock, classes, stock.transform.min_size[-1])
        stock.transform = _AsGiven(stock.transform)
        self.folds_norms = can_fold(self.backbone)

    def final_boxes(self, images: Images) -> tuple[Tensor, Tensor, Tensor]:
        sized = zip(self.normalised(images), images.sizes.tolist(), strict=True)
        found = self.stock([image[:, :height, :width] for image, (height, width) in sized])
        xyxy, scores, labels = (
            nn.utils.rnn.pad_sequence([each[name] for each in found], batch_first=True)
            for name in ("boxes", "scores", "labels")
        )
        return xyxy, scores * (labels > 0), (labels - 1).clamp(min=0)
