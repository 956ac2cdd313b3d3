"""The detectors and images that are timed."""

from pathlib import Path

import torch
from torch import Tensor, nn

from ctaod_core.adaptation.statistics import SourceSettings, collect_statistics
from ctaod_core.data.class_maps import relabel
from ctaod_core.data.class_maps.coco_names import COCO_CLASSES
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.indexing import index_dataset
from ctaod_core.data.reading import read_dataset
from ctaod_core.data.records import DetectorOutput, Images
from ctaod_core.data.streams import Segment, read_batches
from ctaod_core.detectors.base import Detector
from ctaod_core.detectors.faster_rcnn import FasterRcnn, FasterRcnnSettings
from ctaod_core.runtime import Runtime
from plain_loop import Source

DETR = "facebook/detr-resnet-50"
_FOREGROUND_SHARE = 0.1  # of the proposals; NMS leaves some dozens of boxes an image


def first_images(root: Path, split: str, detector: Detector, count: int) -> Dataset:
    """The first images by id, with their mixed shapes."""
    dataset = read_dataset(root, split=split)
    return index_dataset(relabel(dataset.take(range(min(count, len(dataset)))), detector.classes).dataset)


def cache_statistics(
    detector: Detector, sample: Dataset, short_side: int, runtime: Runtime, folder: Path
) -> None:
    """In our form, and in the plain loop's."""
    statistics = collect_statistics(detector, sample, SourceSettings(), runtime, short_side=short_side)
    (folder / SourceSettings.__name__).write_bytes(statistics.to_bytes())
    torch.save(tuple(Source.of(statistics)), folder / "precisions")


@torch.no_grad()
def calibrated_faster_rcnn(backbone: str, coco_root: Path, short_side: int) -> FasterRcnn:
    """ImageNet's backbone under random heads, scaled to give NMS and the object loss their usual work."""
    torch.manual_seed(0)
    detector = FasterRcnn(FasterRcnnSettings(backbone=backbone), COCO_CLASSES, pretrained=True)
    sample = Segment("sample", first_images(coco_root, "train", detector, 2))
    images = next(read_batches(sample, 2, short_side)).images
    head, proposer = detector.box_head, detector.proposal_head
    spreads = {
        **{layer: 1.0 for layer in detector.pyramid.modules() if isinstance(layer, nn.Conv2d)},
        proposer.objectness: 2.0,
        proposer.offsets: 0.2,
        **dict.fromkeys(head.linears, 1.0),
        head.classifier: 3.0,
        head.regressor: 0.5,
    }
    logits = head.predict(_standardised(detector, spreads, images).regions.features)[0].flatten(0, 1)
    margin = logits[:, :-1].logsumexp(1) - logits[:, -1]
    head.classifier.bias[-1] += margin.quantile(1 - _FOREGROUND_SHARE)
    return detector


def _standardised(detector: Detector, spreads: dict[nn.Module, float], images: Images) -> DetectorOutput:
    """In one pass: each layer is rescaled when it first runs, to outputs around 0 with this deviation."""

    def rescale(layer: nn.Conv2d | nn.Linear, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if not (spread := spreads.pop(layer, None)):
            return output
        values = output.movedim(1 if isinstance(layer, nn.Conv2d) else -1, 0).flatten(1)
        factor = spread / values.std(1).mean()
        assert layer.bias is not None
        layer.weight.mul_(factor)
        layer.bias.sub_(values.mean(1)).mul_(factor)
        return layer.forward(*inputs)

    hooks = [layer.register_forward_hook(rescale) for layer in spreads]
    output: DetectorOutput = detector(images)
    for hook in hooks:
        hook.remove()
    return output
