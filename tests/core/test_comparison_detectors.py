"""What defines each of the generalization paper's comparison detectors, on cases worked out by hand."""

import math

import pytest
import torch

from ctaod_core.adaptation.loop import run_stream
from ctaod_core.adaptation.method import Context
from ctaod_core.adaptation.methods.direct import Direct, DirectSettings
from ctaod_core.data.class_maps import relabel
from ctaod_core.data.reading import read_dataset
from ctaod_core.data.records import DetectorOutput, Images, Regions, Targets
from ctaod_core.data.streams import Segment
from ctaod_core.detectors.acsp import centre_maps
from ctaod_core.detectors.anchors import tiled, whole_cells
from ctaod_core.detectors.box_head import labelled_regions
from ctaod_core.detectors.crowddet import paired_losses, second_objects
from ctaod_core.detectors.dense import DenseMaps
from ctaod_core.detectors.faster_rcnn import Proposed
from ctaod_core.detectors.iterdet import already_found, history_map
from ctaod_core.detectors.lla import assign_by_loss
from ctaod_core.detectors.sampling import assign
from ctaod_core.errors import InputError
from ctaod_core.generalization.objective import Batch
from ctaod_core.generalization.objectives.det_advprop import DetAdvProp, DetAdvPropSettings
from ctaod_core.training.batches import TrainingBatches
from ctaod_core.training.loop import Trainer
from ctaod_core.training.settings import TrainingSettings
from support import COMPARED, FP32, TINY_TRAINING, labelled_batch, scenes, tiny

PERSON = ["person"]
BLANK = Images(torch.zeros(1, 3, 128, 128, dtype=torch.uint8), torch.tensor([[128, 128]]))
YES = torch.ones(1, 1, dtype=torch.bool)


def objects(*xyxy, ignored=()):
    boxes, valid = torch.tensor([xyxy], dtype=torch.float32), torch.ones(1, len(xyxy), dtype=torch.bool)
    ignore = torch.tensor([[slot in ignored for slot in range(len(xyxy))]])
    return Targets(boxes, boxes, 0 * valid.long(), ignore, valid, torch.zeros(1, dtype=torch.int64))


@torch.no_grad()
def always(layer, *outputs):
    layer.weight.zero_()
    layer.bias.copy_(torch.tensor(outputs))


def test_each_cascade_head_moves_the_last_ones_box_and_asks_for_more_overlap():
    detector, targets = tiny("cascade-rcnn", PERSON), objects([40, 10, 80, 90])
    for head, odds in zip((detector.box_head, *detector.later_heads), (1, 3, 9), strict=True):
        always(head.classifier, math.log(odds), 0)
        always(head.regressor, 0.6, 0, 0, 0)  # 0.06, 0.03 and 0.02 of the width
    start = torch.tensor([[[28.0, 10, 68, 90]]])  # IoU 28/52; then 30.4/49.6 = 0.61; then 31.6/48.4 = 0.65
    sampled = labelled_regions(start, YES.float(), YES, 0 * YES.long(), targets, 1)
    levels = [torch.zeros(1, 16, 32 >> level, 32 >> level) for level in range(4)]
    regions, losses = detector.decide(
        Proposed(BLANK, levels, start, YES, torch.zeros(1, 1, 64), sampled), targets
    )
    assert losses["class"].item() == pytest.approx(math.log(2) + 0.5 * math.log(4 / 3) + 0.25 * math.log(10))
    assert losses["box"].item() == pytest.approx((3 - 0.6 - 1 / 18) + 0.5 * (20 * 9.6 / 40 - 0.6 - 1 / 18))
    found = detector.detect(BLANK, regions)
    assert found.xyxy[0, 0].tolist() == pytest.approx([32.4, 10, 72.4, 90])
    assert found.scores[0, 0].item() == pytest.approx((1 / 2 + 3 / 4 + 9 / 10) / 3)


def test_crowddet_learns_a_proposals_two_objects_in_the_cheaper_order():
    proposal, targets = (
        torch.tensor([[[10.0, 0, 50, 80]]]),
        objects([14, 0, 54, 80], [2, 0, 42, 80], [90, 0, 99, 9]),
    )
    first = labelled_regions(proposal, YES.float(), YES, 0 * YES.long(), targets, 1)
    wanted = first, second_objects(first, targets, 1)
    assert [each.offsets[0, 0, 0].item() for each in wanted] == pytest.approx([1, -2])
    for shifts in ([1.5, -2], [-2, 1.5]):
        offsets = torch.zeros(1, 1, 2, 1, 4)
        offsets[0, 0, :, 0, 0] = torch.tensor(shifts)
        losses = paired_losses(torch.zeros(1, 1, 2, 2), offsets, wanted)
        assert (losses["class"].item(), losses["box"].item()) == pytest.approx((2 * math.log(2), 0.5**2 / 2))
    assert second_objects(first, objects([14, 0, 54, 80], [2, 0, 42, 80], ignored=[1]), 1).labels.item() == 1


def test_set_nms_spares_only_the_pair_of_one_proposal():
    xyxy, scores = (
        torch.tensor([[[10.0, 0, 50, 80], [11, 0, 51, 80]]]),
        torch.tensor([[[0.9, 0.6], [0.8, 0.7]]]),
    )
    regression = torch.zeros(1, 2, 2, 6)
    regression[..., 0] = scores
    found = tiny("crowddet", PERSON).detect(BLANK, Regions(xyxy, None, None, regression, YES.repeat(1, 2)))
    assert found.scores[found.valid].tolist() == pytest.approx([0.9, 0.6])


def test_the_history_counts_boxes_and_takes_all_but_at_least_one_object():
    targets = objects([0, 0, 3, 2], [2, 1, 4, 3], [0, 0, 4, 3], [0, 0, 1, 1], ignored=[3])
    counts = history_map(targets.xyxy, torch.tensor([[True, True, False, False]]), 3, 4)
    assert counts[0, 0].tolist() == [[1, 1, 1, 0], [1, 1, 2, 1], [0, 0, 1, 1]]
    many = Targets._make(
        [*(each.expand(900, *each.shape[1:]) for each in targets[:-1]), torch.arange(900) * 7919]
    )
    known = already_found(many).float()
    assert known.sum(1).long().bincount().tolist() == pytest.approx([300] * 3, abs=50)
    assert known.mean(0).tolist() == pytest.approx([1 / 3] * 3 + [0], abs=0.06)


@torch.no_grad()
def test_iterdets_second_pass_sees_the_first_ones_boxes_and_suppresses_none():
    images, seen = labelled_batch(scenes(1), [0])[0], []
    once, twice = (tiny("iterdet", passes=passes) for passes in (1, 2))
    twice.history.weight.zero_()
    twice.history.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    first, both = (each.detect(images, each(images).regions) for each in (once, twice))
    assert torch.equal(*seen, history_map(first.xyxy, first.valid, 128, 192)) and seen[0].max() > 1
    assert torch.equal(both.scores[both.valid], first.scores[first.valid].repeat_interleave(2))
    with pytest.raises(InputError, match="a ResNet's stem"):
        tiny("iterdet", backbone="swin-mini")


def test_alfnets_second_step_starts_from_the_first_ones_box():
    detector, levels = tiny("alfnet", PERSON), [torch.zeros(1, 16, 1, 1)]
    for classifier, regressor, odds, shift in zip(
        detector.classifiers, detector.regressors, (1, 4), (2, 0.5), strict=True
    ):
        always(classifier, *[math.log(odds)] * 2)
        always(regressor, *[shift, 0, 0, 0] * 2)
    # The second anchor's IoU is 3/7, which the first step neither accepts nor rejects. It then moves to 2/3.
    anchors, targets = torch.tensor([[12.0, 0, 32, 50], [2, 0, 22, 50]]), objects([10, 0, 30, 50])
    guesses, losses = detector.guess(
        DenseMaps(levels, detector.hidden(levels), anchors, YES.repeat(1, 2)), targets
    )
    assert guesses.xyxy[0, :, 0].tolist() == pytest.approx([17, 7])
    assert guesses.scores.flatten().tolist() == pytest.approx([0.5 * 0.8] * 2)
    # The first anchor moves from 9/11 to 7/13, which the second step does not accept.
    assert losses["box"].item() == pytest.approx((3 - 0.5) + (1.5 - 0.5))
    assert losses["class"].item() == pytest.approx(0.25 * (0.5**2 * math.log(2) + 0.2**2 * math.log(1.25)))
    width, height = (detector.cell_anchors[0, 0, 2:] * 2).tolist()
    assert (width, width / height) == pytest.approx((8, 0.41))


def test_acsp_learns_a_centre_a_height_and_an_offset():
    detector, hidden = tiny("acsp", PERSON), [torch.zeros(1, 16, 3, 1)]
    always(detector.centres, 0), always(detector.offsets, 0, 0), always(detector.sizes, 0, math.log(2))
    cells, inside = tiled(whole_cells([4])[0], hidden[0], 4, 4), YES.repeat(1, 3)
    guesses, losses = detector.guess(DenseMaps([], hidden, cells, inside), objects([1, -1, 5, 7]))
    assert guesses.xyxy[0, 0].tolist() == pytest.approx([2 - 0.18 * 64, -30, 2 + 0.18 * 64, 34])
    # The centre lies in the first cell. The box, two cells tall, covers the second too.
    damped = (1 - math.exp(-0.5 / 0.65**2)) ** 4
    assert losses["class"].item() == pytest.approx(0.01 * 0.25 * math.log(2) * (1 + damped + 1))
    assert losses["box"].item() == pytest.approx(0.05 * (math.log(64) / math.log(8) - 1))
    assert losses["box_offset"].item() == pytest.approx(0.1 * 2 * 0.25**2 / 2)


def test_a_person_whose_centre_is_below_the_image_is_learnt_on_its_last_row():
    cells, inside = (
        tiled(whole_cells([4])[0], torch.zeros(1, 1, 4, 1), 4, 4),
        torch.tensor([[True, True, False, False]]),
    )
    targets = objects([0, 2, 4, 18])
    assert centre_maps(cells[:, :2] + 2, inside, targets)[2][0, :2].tolist() == [1, 0]
    targets = objects([0, 7, 4, 18])  # the padding has its best anchors
    assert assign(cells[None], inside, targets, low=0.4, high=0.5, rescue=True).positive[0, 1]


def test_lla_gives_a_place_to_the_object_that_it_predicts_best():
    cells = tiled(
        whole_cells([8])[0], torch.zeros(1, 1, 1, 7), 8, 8
    )  # their middles are at x = 4, 12, ... 52
    targets = objects([0, 0, 24, 8], [8, 0, 32, 8], [51, 0, 53, 8], ignored=[2])
    left, right = targets.xyxy[0, :2].tolist()
    xyxy = torch.tensor([[left, right, [2, 0, 26, 8], [30, 0, 32, 8], left, right, left]])
    found = assign_by_loss(cells, YES.repeat(1, 7), torch.zeros(1, 7, 1), xyxy, targets, places=2)
    # Both claim the third place. The fifth and sixth predict well, but lie outside.
    assert torch.where(found.positive, found.target, -1).tolist() == [[0, 1, 0, -1, -1, -1, -1]]
    assert found.negative.tolist() == [[False, False, False, True, True, True, False]]
    doubtful = torch.tensor([-9.0, 0, 0, 0, 0, 0, 0]).view(1, 7, 1)
    assert not assign_by_loss(cells, YES.repeat(1, 7), doubtful, xyxy, targets, places=2).positive[0, 0]


class TwoPixels(torch.nn.Module):
    """Its class loss rises with the first pixel, and its box loss falls with the second."""

    def __init__(self):
        super().__init__()
        self.backbone = torch.nn.BatchNorm2d(1).eval()

    def forward(self, images, rates):
        losses = images.pixels.flatten(1) * rates
        return DetectorOutput([], None, {}, {"class": losses[:, 0], "proposal_box": -losses[:, 1]})


def test_det_advprop_keeps_each_images_more_harmful_attack():
    objective = DetAdvProp(detector := TwoPixels(), DetAdvPropSettings(), None)
    pixels = torch.tensor([[100, 100], [100, 100], [254, 100]], dtype=torch.uint8).view(3, 1, 1, 2)
    batch = Batch(Images(pixels, None), torch.tensor([[3.0, 1], [1, 3], [3, 1]]), None)
    assert objective.adversarial(detector, batch).flatten(1).tolist() == [[102, 100], [100, 98], [255, 100]]


def test_an_adversarial_image_reaches_a_norm_with_the_clean_ones_moments():
    objective = DetAdvProp(detector := TwoPixels(), DetAdvPropSettings(), None)
    clean, attacked = torch.tensor([[1.0, 3, 0], [14, 4, 0]]).view(2, 1, 1, 1, 3)
    objective.before_forward(Batch(Images(clean, torch.tensor([[1, 2]])), None, None))
    assert detector.backbone(clean).flatten().tolist() == pytest.approx([1, 3, 0], abs=1e-3)
    assert detector.backbone(attacked).flatten()[:2].tolist() == pytest.approx([3, 1], abs=1e-3)


@pytest.fixture(scope="module")
def pedestrians(samples):
    """Four COCO images in which everybody is upright and large."""
    coco = relabel(read_dataset(samples / "data/coco"), PERSON).dataset

    def suits(row):
        own = coco.objects_of(row)
        width, height = (own.xyxy[:, 2:] - own.xyxy[:, :2]).T
        upright = (width > 0.22 * height) & (width < 0.6 * height) & (height > 0.2 * min(coco.size(row)))
        return len(width) > 1 and upright.all() and not own.ignore.any()

    return coco.take([*filter(suits, range(len(coco)))][:4])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "objective"), [*((kind, "plain") for kind in COMPARED), ("faster-rcnn", "det-advprop")]
)
def test_it_overfits_a_few_real_pedestrians(kind, objective, pedestrians):
    detector = tiny(kind, PERSON, pyramid_channels=32)
    settings = TrainingSettings(**TINY_TRAINING | {"batch_size": 2}, steps=400, clip_norm=2)
    list(
        Trainer(
            detector, TrainingBatches([pedestrians], [1], settings, 128), settings, FP32, objective
        ).steps()
    )
    (domain,) = run_stream(Direct(detector, DirectSettings(), Context(FP32)), [Segment("seen", pedestrians)])
    print(f"{kind}+{objective}: AP50 {domain.scores['AP50']:.3f} on {len(pedestrians.objects.label)} people")
    assert len(pedestrians) == 4 and domain.scores["AP50"] > 0.9
