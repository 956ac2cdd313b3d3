"""What every registered method must do."""

import copy

import numpy as np
import pytest
import safetensors.torch
import torch

from ctaod_core.adaptation.loop import run_stream
from ctaod_core.adaptation.method import Context
from ctaod_core.adaptation.methods import METHODS
from ctaod_core.adaptation.presets import PRESETS
from ctaod_core.adaptation.statistics import SourceSettings, collect_statistics
from ctaod_core.data.streams import Segment
from ctaod_core.detectors.detr import Detr
from ctaod_core.runtime import Runtime
from support import FP32, labelled_batch, scenes, tiny_detector, tiny_stock_detr

ADAPTING = [name for name in METHODS.names() if name != "direct"]
EXACT = {"rtol": 0, "atol": 0}


@pytest.fixture(scope="module")
def batches():
    night = scenes(24, time_of_day="night")
    return [labelled_batch(night, range(start, start + 4))[0] for start in range(0, 24, 4)]


def build(name, detector, statistics, runtime=FP32, seed=0, **settings):
    return METHODS[name](
        detector, METHODS[name].settings_type(**settings), Context(runtime, statistics, seed=seed)
    )


@pytest.mark.parametrize("name", ADAPTING)
@pytest.mark.parametrize("kind", ["resnet", "swin", "detr"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_only_the_adaptors_move_and_predictions_come_first(name, kind, precision, trained, source, batches):
    detector = {
        "resnet": lambda: trained,
        "swin": lambda: tiny_detector("swin-mini"),
        "detr": lambda: Detr(tiny_stock_detr()),
    }[kind]()
    runtime, original = Runtime.select("cpu", precision), copy.deepcopy(detector.state_dict())
    statistics = collect_statistics(detector, source.take(range(24)), SourceSettings(), runtime)
    method = build(name, detector, statistics, runtime, ema_rate=0.5)
    before = copy.deepcopy(method.detector.state_dict())

    steps = [method.step(images) for images in batches[:3]]
    assert steps[0].updated
    # The same kernels run with and without gradients, except for attention.
    tolerance = EXACT if kind == "resnet" else {"rtol": 0, "atol": 1e-4 if precision == "fp32" else 0.05}
    direct = build("direct", detector, None, runtime).step(batches[0])
    torch.testing.assert_close(steps[0].detections.scores, direct.detections.scores, **tolerance)
    moved = {
        key for key, tensor in method.detector.state_dict().items() if not torch.equal(tensor, before[key])
    }
    assert moved and all(".adaptor." in key for key in moved)
    torch.testing.assert_close(detector.state_dict(), original, **EXACT)


@pytest.mark.parametrize("name", METHODS.names())
def test_state_resumes_resets_and_survives_a_warm_up(name, trained, statistics, batches):
    method = build(name, trained, statistics)
    first = [method.step(images) for images in batches[:3]]
    saved = safetensors.torch.save(method.state_dict())
    rest = [method.step(images) for images in batches[3:]]

    resumed = build(name, trained, statistics, seed=1)
    resumed.load_state_dict(safetensors.torch.load(saved))
    resumed.warm_up(batches[0])
    torch.testing.assert_close([resumed.step(images) for images in batches[3:]], rest, **EXACT)
    method.reset()
    torch.testing.assert_close([method.step(images) for images in batches[:3]], first, **EXACT)


def test_a_run_repeats_exactly_from_its_seed(trained, statistics):
    stream = [Segment("rain", scenes(42, weather="rain"))]

    def predictions(seed):
        torch.rand(seed + 1)  # the global generator must not matter
        (domain,) = run_stream(
            build("align-skip", trained, statistics, Runtime.select("cpu"), seed, r=4, lr=0.01), stream
        )
        return np.column_stack(domain.predictions)

    assert np.array_equal(predictions(0), predictions(0))
    assert not np.array_equal(predictions(0), predictions(1))


def test_skipping_spans_direct_test_to_always_updating(trained, statistics, batches):
    def detections(name, **settings):
        method = build(name, trained, statistics, **settings)
        return [method.step(images).detections for images in batches]

    torch.testing.assert_close(
        detections("align-skip", tau1="inf", tau2="inf"), detections("direct"), **EXACT
    )
    torch.testing.assert_close(detections("align-skip", tau1=0), detections("align"), **EXACT)
    assert not torch.equal(detections("align")[-1].scores, detections("direct")[-1].scores)


@pytest.mark.parametrize("preset", PRESETS)
def test_updates_lower_the_image_loss(preset, trained, statistics, batches):
    def final_loss(**settings):
        method = build("align", trained, statistics, preset=preset, **settings)
        return [method.step(images) for images in batches * 4][-1].signals["image_loss"]

    assert final_loss() < final_loss(lr=1e-12)


def test_presets_name_real_settings_and_yield_to_explicit_ones():
    kind = METHODS["align-skip"].settings_type
    assert all(values.keys() <= kind.model_fields.keys() for values in PRESETS.values())
    assert (kind(preset="released").gap_factor, kind(preset="released", gap_factor=3).gap_factor) == (2, 3)
