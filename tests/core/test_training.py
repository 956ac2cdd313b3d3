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
