import copy
import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from ctaod_core.adaptation.loop import run_stream
from ctaod_core.adaptation.method import Context
from ctaod_core.adaptation.methods.direct import Direct, DirectSettings
from ctaod_core.data.building import build_dataset, object_record
from ctaod_core.data.streams import Segment
from ctaod_core.runtime import Runtime
from ctaod_core.training.batches import TrainingBatches
from ctaod_core.training.checkpoint_choice import CheckpointChoice
from ctaod_core.training.loop import Trainer
from ctaod_core.training.settings import TrainingSettings
from support import FP32, TINY_TRAINING, scenes, tiny_detector


def trainer(source, seed=0):
    settings = TrainingSettings(**TINY_TRAINING, steps=6, short_sides=(96, 160), seed=seed)
    return Trainer(
        tiny_detector(), TrainingBatches([source], [1], settings, 128), settings, Runtime.select("cpu")
    )


def finished(training):
    list(training.steps())
    return training.detector.state_dict()


@pytest.mark.parametrize(("short_side", "least"), [(128, 0.5), (160, 0.3)])
def test_the_detector_learns_and_boxes_return_to_original_pixels(trained, short_side, least):
    method = Direct(trained, DirectSettings(), Context(FP32))
    (domain,) = run_stream(method, [Segment("clean", scenes(60))], short_side=short_side)
    assert domain.scores["AP50"] > least


def test_training_repeats_from_its_seed_and_resumes_exactly(source):
    interrupted = trainer(source)
    for step in interrupted.steps():
        if step.done == 3:
            break
    resumed = trainer(source)
    resumed.load_state_dict(copy.deepcopy(interrupted.state_dict()))
    whole = finished(trainer(source))
    torch.testing.assert_close(finished(resumed), whole, rtol=0, atol=0)
    other = finished(trainer(source, seed=1))
    assert not torch.equal(other["box_head.classifier.weight"], whole["box_head.classifier.weight"])


def test_equal_sampling_takes_turns_and_sees_a_whole_source_before_repeating_it():
    def plain_images(shades):
        rows = []
        for shade in shades:
            Image.new("RGB", (32, 32), (shade,) * 3).save(buffer := io.BytesIO(), "PNG")
            rows.append(
                {"id": str(shade), "encoded": buffer.getvalue(), "width": 32, "height": 32, "objects": []}
            )
        return build_dataset("plain", rows, ["a"])

    sources = [plain_images(range(3)), plain_images(range(100, 130))]
    batches = TrainingBatches(sources, [1, 1], TrainingSettings(batch_size=4, sampling="equal"), 32)
    seen = torch.cat([batches.batch(step)[0].pixels[:, 0, 0, 0] for step in range(15)])
    assert sorted(seen[1::2].tolist()) == list(range(100, 130))
    assert seen[::2].view(10, 3).sort().values.tolist() == [[0, 1, 2]] * 10


def test_the_papers_schedule_equals_torchs_multistep(source):
    paper = TrainingSettings(preset="rapt-paper")
    assert (paper.steps, paper.batch_size, paper.lr, paper.long_side) == (20 * 30_000, 16, 0.02, 1792)
    short = {"steps": 20, "batch_size": 1, "warmup_steps": 0, "short_sides": (64, 64)}
    settings = TrainingSettings(preset="rapt-paper", **short)
    training = Trainer(tiny_detector(), TrainingBatches([source], [1], settings, 128), settings, FP32)
    reference = torch.optim.SGD([torch.zeros(1)], 0.02)
    schedule = torch.optim.lr_scheduler.MultiStepLR(reference, [14, 18])
    for _ in training.steps():
        assert training.state_dict()["optimizer"]["param_groups"][0]["lr"] == pytest.approx(
            *schedule.get_last_lr()
        )
        reference.step()
        schedule.step()


def test_the_checkpoint_that_scores_best_is_kept(trained):
    choice = CheckpointChoice([scenes(12, split="tuning")], FP32)
    for step, detector in enumerate([tiny_detector(), trained, tiny_detector()]):
        choice.consider(step, detector)
    assert choice.step == 1
    torch.testing.assert_close(choice.weights, dict(trained.state_dict()), rtol=0, atol=0)


def test_a_whole_body_that_leaves_the_image_is_kept_whole_only_on_request():
    Image.new("RGB", (200, 100)).save(buffer := io.BytesIO(), "PNG")
    row = {"id": "1", "encoded": buffer.getvalue(), "width": 200, "height": 100}
    dataset = build_dataset("legs below", [row | {"objects": [object_record((80, 70, 120, 170), "a")]}])
    batches = TrainingBatches([dataset], [1], TrainingSettings(batch_size=1, long_side=100), 50)
    whole, clipped = (batches.batch(0, clips_boxes=each)[1] for each in (False, True))
    assert (whole.xyxy[0, 0].tolist(), bool(whole.ignore[0, 0])) == ([40, 35, 60, 85], False)
    assert (clipped.xyxy[0, 0].tolist(), bool(clipped.ignore[0, 0])) == ([40, 35, 60, 50], True)


@given(st.integers(0, 10_000))
def test_boxes_follow_the_pixels_through_resize_crop_and_flip(step):
    image, buffer = Image.new("RGB", (300, 200)), io.BytesIO()
    ImageDraw.Draw(image).rectangle([40, 30, 119, 89], "white")
    image.save(buffer, "PNG")
    row = {
        "id": "1",
        "encoded": buffer.getvalue(),
        "width": 300,
        "height": 200,
        "objects": [object_record((40, 30, 120, 90), "a")],
    }
    settings = TrainingSettings(batch_size=1, short_sides=(100, 300), crop=(128, 160))
    images, targets = TrainingBatches([build_dataset("square", [row])], [1], settings, 128).batch(step)
    rows, columns = np.nonzero(images.pixels[0, 0].numpy() > 127)
    if targets.valid.any():
        drawn = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        np.testing.assert_allclose(targets.xyxy[0, 0], drawn, atol=1)
    else:
        assert len(set(rows)) <= 1 or len(set(columns)) <= 1
