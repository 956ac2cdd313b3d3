import torch
from torchvision.models.detection import retinanet
from torchvision.models.detection._utils import Matcher
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import box_iou

from ctaod_core.adaptation.loop import run_stream
from ctaod_core.adaptation.method import Context
from ctaod_core.adaptation.methods.direct import Direct, DirectSettings
from ctaod_core.data.streams import Segment
from ctaod_core.detectors.dense import anchor_losses
from ctaod_core.detectors.sampling import assign
from ctaod_core.runtime import Runtime
from ctaod_core.training.batches import TrainingBatches
from ctaod_core.training.loop import Trainer
from ctaod_core.training.settings import TrainingSettings
from support import FP32, TINY_TRAINING, labelled_batch, scenes, tiny_detector, tiny_retinanet


def test_its_anchors_are_torchvisions_before_rounding():
    sizes = [[size * 2 ** (n / 3) for n in range(3)] for size in (16, 32, 64, 128, 256)]
    for ours, theirs in zip(
        tiny_retinanet().cell_anchors, AnchorGenerator(sizes, [(0.5, 1, 2)] * 5).cell_anchors, strict=True
    ):
        assert sorted(ours.round().tolist()) == sorted(theirs.tolist())


def test_its_losses_equal_torchvisions():
    images, targets = labelled_batch(scenes(3, pedestrians=4), range(3))
    targets = targets._replace(ignore=targets.ignore & False)
    anchors = tiny_retinanet(candidates=10**6)(images).regions.xyxy[0]
    logits, offsets = torch.randn(3, len(anchors), 2), torch.randn(3, len(anchors), 4)
    inside = torch.ones(3, len(anchors), dtype=torch.bool)
    assignment = assign(anchors[None], inside, targets, low=0.4, high=0.5, rescue=True)
    ours = anchor_losses(anchors, assignment, logits, offsets, targets)

    truth = [
        {"boxes": targets.xyxy[n, own], "labels": targets.labels[n, own]}
        for n, own in enumerate(targets.valid)
    ]
    matches = [
        Matcher(0.5, 0.4, allow_low_quality_matches=True)(box_iou(each["boxes"], anchors)) for each in truth
    ]
    outputs = {"cls_logits": logits, "bbox_regression": offsets}
    theirs = retinanet.RetinaNetHead(8, 9, 2).compute_loss(truth, outputs, [anchors] * 3, matches)
    torch.testing.assert_close(ours["class"].mean(), theirs["classification"], rtol=1e-4, atol=0)
    torch.testing.assert_close(ours["box"].mean(), theirs["bbox_regression"], rtol=1e-4, atol=0)


def test_it_learns():
    detector, few = tiny_retinanet(pyramid_channels=32), scenes(4, split="train")
    settings = TrainingSettings(**TINY_TRAINING, steps=150)
    list(
        Trainer(detector, TrainingBatches([few], [1], settings, 128), settings, Runtime.select("cpu")).steps()
    )
    (domain,) = run_stream(Direct(detector, DirectSettings(), Context(FP32)), [Segment("seen", few)])
    assert domain.scores["AP50"] > 0.7


def test_the_binary_class_loss_is_that_of_the_scores_which_the_detector_gives():
    output = tiny_detector(class_loss="binary")(*labelled_batch(scenes(2), [0, 1]))
    regions, scores = output.second_stage.regions, output.regions.probabilities
    right = torch.where(torch.nn.functional.one_hot(regions.labels, 3).bool(), scores, 1 - scores)
    torch.testing.assert_close(output.region_losses["class"], -right.log().sum(-1) * regions.shares)
