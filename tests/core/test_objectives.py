"""What every registered objective must do, and what defines each."""

import copy
import io
import itertools
import subprocess
import sys
from datetime import timedelta

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

from ctaod_core import seeded
from ctaod_core.data.dataset import concatenate
from ctaod_core.data.records import Images
from ctaod_core.errors import InputError
from ctaod_core.generalization.combination import Combination, parse_objectives
from ctaod_core.generalization.objective import Batch
from ctaod_core.generalization.objectives import OBJECTIVES
from ctaod_core.generalization.objectives.corruption import OPERATIONS
from ctaod_core.generalization.objectives.jigen import distant_orders
from ctaod_core.runtime import Runtime
from ctaod_core.training.batches import TrainingBatches
from ctaod_core.training.loop import Trainer
from ctaod_core.training.settings import TrainingSettings
from support import FP32, ROOT, TINY_TRAINING, labelled_batch, scenes, tiny, tiny_detector, tiny_retinanet

CHANGING = [
    "corruption",
    "det-advprop",
    "haze",
    "jigen",
    "norm-perturbation",
    "rapt",
    "rsc",
    "stablenet",
    "weight-averaging",
]
SETTINGS = TrainingSettings(**TINY_TRAINING, steps=4, short_sides=(64, 96))
EXACT = {"rtol": 0, "atol": 0}


def trainer(source, objectives, detector=None, runtime=FP32):
    batches = TrainingBatches([source], [1], SETTINGS, 128)
    return Trainer(detector or tiny_detector(), batches, SETTINGS, runtime, objectives)


def finished(training):
    list(training.steps())
    return training.detector.state_dict()


def objective(name, detector, **values):
    return OBJECTIVES[name](detector, OBJECTIVES[name].settings_type(**values), SETTINGS)


def batch_of(rows, step=0):
    return Batch(*labelled_batch(scenes(max(rows) + 1), rows), torch.tensor(step))


@pytest.fixture(scope="module")
def plain(source):
    return finished(trainer(source, "plain"))


def test_haze_keeps_a_share_of_the_scenes_light_and_adds_its_own():
    haze, shares = objective("haze", tiny_detector(), hazy_share=1, least_transmission=0.2), []
    for seed in range(30):
        black, white = (
            np.asarray(haze.augmented(Image.new("RGB", (40, 30), colour), np.random.default_rng(seed)), float)
            for colour in ("black", "white")
        )
        shares.append(kept := (white - black) / 255)
        assert np.ptp(kept, axis=2).max() < 0.01 and black.max() <= 255 * (1 - kept.min()) + 1
    assert 0.19 < np.min(shares) < 0.35 and np.max(shares) > 0.9


def test_every_objective_is_under_contract():
    assert OBJECTIVES.names() == sorted([*CHANGING, "plain"])


@pytest.mark.parametrize("name", CHANGING)
def test_it_changes_the_model_exports_nothing_else_and_resumes_exactly(name, source, plain):
    whole = finished(trainer(source, name))
    assert whole.keys() == plain.keys()
    assert not torch.equal(whole["stages.body.conv1.weight"], plain["stages.body.conv1.weight"])

    interrupted, resumed = trainer(source, name), trainer(source, name)
    list(itertools.islice(interrupted.steps(), 3))
    torch.save(interrupted.state_dict(), file := io.BytesIO())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    torch.testing.assert_close(finished(resumed), whole, **EXACT)


def test_with_no_inner_steps_rapt_is_exactly_plain_training(source, plain):
    training = trainer(source, {"rapt": {"inner_steps": 0}})
    torch.testing.assert_close(finished(training), plain, **EXACT)
    assert training.mean_signals()["weight_spread"] == 0


@pytest.mark.parametrize(
    ("build", "refused"),
    [
        (lambda: tiny_detector(class_loss="binary"), {}),
        (lambda: tiny_detector("swin-mini"), {}),
        (lambda: tiny_detector("vit-mini"), {"norm-perturbation": "a plain ViT has no stages"}),
        (tiny_retinanet, {"rapt": "weighs proposals", "rsc": "masks RoI features"}),
        (lambda: tiny("crowddet"), {"rsc": "makes several"}),
        pytest.param(lambda: tiny("cascade-rcnn"), {"rsc": "makes several"}, marks=pytest.mark.slow),
        pytest.param(lambda: tiny("iterdet"), {}, marks=pytest.mark.slow),
        pytest.param(
            lambda: tiny("acsp"),
            {"rapt": "weighs proposals", "rsc": "masks RoI features"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_all_that_fit_a_detector_combine_in_bf16_and_the_rest_refuse(build, refused, source):
    for name, reason in refused.items():
        with pytest.raises(InputError, match=reason):
            trainer(source, name, build())
    training = trainer(source, sorted({*CHANGING} - {*refused}), build(), Runtime.select("cpu", "bf16"))
    assert all(weight.isfinite().all() for weight in finished(training).values())
    images = batch_of([0]).images
    first, second = (training.detector(images).feature_maps[0].values for _ in range(2))
    assert torch.equal(first, second)


@pytest.mark.parametrize(
    "objectives",
    [
        "plain",
        {"rapt": {"inner_steps": 2, "kmeans_steps": 1}, "norm-perturbation": {}},
        {"jigen": {}, "stablenet": {"inner_steps": 2}},
    ],
)
def test_the_training_step_is_one_graph(objectives):
    combination, batch = (
        Combination(tiny_detector().train(), parse_objectives(objectives), SETTINGS),
        batch_of(range(4)),
    )
    torch.compiler.reset()
    torch.testing.assert_close(
        torch.compile(combination, backend="eager", fullgraph=True)(batch), combination(batch)
    )


def test_all_that_trains_gets_a_gradient_as_ddp_requires():
    for detector in (
        tiny(kind, backbone=backbone)
        for kind in ("retinanet", "alfnet", "acsp", "lla")
        for backbone in ("swin-mini", "vit-mini")
    ):
        batch = batch_of([0, 1])
        sum(detector(batch.images, batch.targets).mean_losses().values()).backward()
        assert not [
            name for name, each in detector.named_parameters() if each.requires_grad and each.grad is None
        ]


def _train_with_a_checked_step(rank, meeting):
    torch.distributed.init_process_group("gloo", meeting, timedelta(seconds=20), world_size=2, rank=rank)
    torch.compile = lambda function: function
    # One image has more boxes than the others, so that one worker alone meets a new shape.
    source = concatenate([scenes(7), scenes(1, pedestrians=40)])
    settings = TrainingSettings(**{**TINY_TRAINING, "batch_size": 2}, steps=8)
    batches, runtime = TrainingBatches([source], [1], settings, 128), Runtime.select("cpu", "fp32", True)
    list(Trainer(tiny_detector(), batches, settings, runtime, "rapt+stablenet").steps())


@pytest.mark.slow
def test_workers_that_gather_stay_in_step_when_asked_to_compile(tmp_path):
    program = f"""
import sys; sys.path[:0] = [{str(ROOT / "tests")!r}, {str(ROOT / "tests/core")!r}]
import test_objectives; test_objectives._train_with_a_checked_step(int(sys.argv[1]), sys.argv[2])
"""
    workers = [
        subprocess.Popen([sys.executable, "-c", program, rank, (tmp_path / "meeting").as_uri()])
        for rank in "01"
    ]
    assert [worker.wait(300) for worker in workers] == [0, 0]


def test_a_combination_has_one_spelling():
    spellings = [
        "RAPT + corruption",
        "corruption,rapt",
        ["plain", "rapt", "corruption"],
        {"rapt": None, "corruption": {}},
    ]
    assert all(
        list(parse_objectives(each).items()) == list(parse_objectives(spellings[0]).items())
        for each in spellings
    )


def test_seeded_numbers_are_standard_normal_and_independent_between_images():
    from scipy import stats

    draws = seeded.normal(torch.arange(200), 100)
    assert (
        stats.kstest(draws.flatten(), "norm").pvalue > 0.01
        and abs(np.corrcoef(draws[:-1].flatten(), draws[1:].flatten())[0, 1]) < 0.03
    )


def test_norm_perturbation_scales_each_channels_mean_and_spread_by_factors_around_one():
    sizes = torch.tensor([[16, 12]] * 400)
    batch = Batch(Images(None, sizes), batch_of([0]).targets._replace(seeds=torch.arange(400)), None)
    values = torch.randn(400, 8, 4, 4) + 5
    values[..., 3] = 100  # padding
    before, after = (
        values[..., :3],
        objective("norm-perturbation", tiny_detector()).perturbed(values, 0, batch)[..., :3],
    )
    changed = (before != after).flatten(1).any(1)
    assert 0.42 < changed.float().mean() < 0.58
    centred = [each - each.mean((2, 3), keepdim=True) for each in (before, after)]
    of_spread = (centred[0] * centred[1]).sum((2, 3)) / centred[0].square().sum((2, 3))
    factors = torch.stack([of_spread, after.mean((2, 3)) / before.mean((2, 3))])[:, changed].flatten(1)
    torch.testing.assert_close(factors.mean(1), torch.ones(2), atol=0.06, rtol=0)
    torch.testing.assert_close(factors.cov(), 0.75**2 * torch.eye(2), atol=0.06, rtol=0)


def test_rsc_masks_what_the_true_class_depends_on_most(trained):
    detector, batch = copy.deepcopy(trained), batch_of(range(8))
    stage = detector(batch.images, batch.targets).second_stage
    kept, axes = objective("rsc", detector).kept(detector, stage, batch.targets.seeds), set()
    challenged = ~kept.flatten(2).all(-1)
    assert challenged.sum(1).tolist() == [round(32 / 3)] * 8
    for image, slot in challenged.nonzero()[::7]:
        grid, mask = stage.grids[image, slot].detach().requires_grad_(), ~kept[image, slot]
        logit = detector.region_logits(grid[None, None])[0, 0, stage.regions.labels[image, slot]]
        by_channel = torch.autograd.grad(logit, grid)[0].mean((0, 1))
        axes.add(axis := "channels" if mask.all(0).all(0).any() else "bins")
        scores, masked = (by_channel, mask[0, 0]) if axis == "channels" else (grid @ by_channel, mask[..., 0])
        assert (
            masked.sum() == round(masked.numel() / 3) and scores[masked].min() >= scores[~masked].max() - 1e-5
        )
    assert axes == {"channels", "bins"}
    masked_loss = detector.region_losses(stage._replace(grids=stage.grids * kept))["class"].sum()
    assert masked_loss > 1.2 * detector.region_losses(stage)["class"].sum()


def test_a_jigsaws_answer_names_the_order_of_its_tiles():
    numbered = torch.arange(9, dtype=torch.uint8).view(3, 3).repeat_interleave(20, 0).repeat_interleave(30, 1)
    pixels = functional.pad(numbered, (0, 6, 0, 4), value=99).expand(200, 3, -1, -1)
    jigen = objective("jigen", tiny_detector(), unshuffled=0.3, tile=32)
    puzzles, answers = jigen.puzzles(Images(pixels, torch.tensor([[60, 90]] * 200)), torch.arange(200))
    expected = jigen.orders[answers].view(-1, 3, 3).repeat_interleave(32, 1).repeat_interleave(32, 2)
    assert torch.equal(puzzles.pixels[:, 0].long(), expected)
    assert 0.2 < (answers == 0).float().mean() < 0.4 and answers.max() == 30
    assert min((a != b).sum() for a, b in itertools.combinations(distant_orders(30), 2)) >= 7


def test_stablenet_gives_all_of_an_images_losses_one_weight_and_remembers_earlier_batches(trained):
    def weights(stablenet, batch):
        output = trained(batch.images, batch.targets)
        revised = stablenet.revised(trained, batch, output)[0]
        found = revised.image_losses["proposal_objectness"] / output.image_losses["proposal_objectness"]
        torch.testing.assert_close(
            revised.region_losses["class"], output.region_losses["class"] * found[:, None]
        )
        return found.detach()

    last, found = batch_of(range(4), step=1), []
    for earlier in (range(4, 8), range(8, 12)):
        weights(stablenet := objective("stablenet", trained), batch_of(earlier))
        found.append(weights(stablenet, last))
        torch.testing.assert_close(weights(stablenet, last), found[-1], **EXACT)
    assert float(found[0].mean()) == pytest.approx(1) and found[0].std() > 0.05
    assert not torch.allclose(*found, atol=0.02)


def test_weight_averaging_equals_torchs_averaged_model(source):
    training = trainer(source, {"weight-averaging": {"average_from": 0.25}})
    reference = torch.optim.swa_utils.AveragedModel(training.detector)
    for step in training.steps():
        if step.done > 1:
            reference.update_parameters(training.detector)
            torch.testing.assert_close(training.snapshot().state_dict(), reference.module.state_dict())
    torch.testing.assert_close(training.detector.state_dict(), reference.module.state_dict())


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_corruption_changes_the_pixels_but_moves_nothing(operation):
    image = scenes(1).image(0).resize((384, 256))
    before, after = (
        np.asarray(each, float).mean(-1) for each in (image, operation(image, 0.8, np.random.default_rng(0)))
    )
    likeness = {
        shift: np.corrcoef(np.roll(before, shift, (0, 1)).ravel(), after.ravel())[0, 1]
        for shift in itertools.product((-2, 0, 2), repeat=2)
    }
    assert np.abs(before - after).mean() > 0.2 and max(likeness, key=likeness.get) == (0, 0)
