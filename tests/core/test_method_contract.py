"""What every registered method must do."""

import copy
import re

import numpy as np
import pytest
import safetensors.torch
import torch

from ctaod_core.adaptation.loop import run_stream
from ctaod_core.adaptation.method import Context
from ctaod_core.adaptation.methods import METHODS
from ctaod_core.adaptation.presets import PRESETS
from ctaod_core.data.records import Images
from ctaod_core.data.streams import Segment
from ctaod_core.detectors.detr import Detr
from ctaod_core.errors import InputError
from ctaod_core.runtime import Runtime
from support import (
    COMPARED,
    FP32,
    labelled_batch,
    method_for,
    scenes,
    tiny,
    tiny_detector,
    tiny_retinanet,
    tiny_stock_detr,
)

ANY_WEIGHT = "weight|bias|gamma|cls_token|pos_embed"
# A method, settings under which it acts at once, and the weights that may change.
ADAPTING = {
    **{name: (name, {"ema_rate": 0.5}, r"\.adaptor\.") for name in ("align", "evenly-skip")},
    "align-skip": ("align-skip", {"ema_rate": 0.5, "tau1": 0.01}, r"\.adaptor\."),
    "align norms": ("align", {"update": "norms"}, r"(bn\d|norm\d?|norms\.\d|downsample\.1)\.(weight|bias)$"),
    "align backbone": ("align", {"update": "backbone"}, ANY_WEIGHT),
    "equalise": ("equalise", {"min_shift": -9}, ""),
    "norm": ("norm", {}, ""),
    "dua": ("dua", {}, "running_(mean|var)$"),
    "actmad": ("actmad", {"lr": 1e-3}, ANY_WEIGHT),
    "mean-teacher": ("mean-teacher", {"lr": 1e-3, "teacher_decay": 0.5}, ANY_WEIGHT),
}
EXACT = {"rtol": 0, "atol": 0}


@pytest.fixture(scope="module")
def batches():
    night = scenes(24, time_of_day="night")
    return [labelled_batch(night, range(start, start + 4))[0] for start in range(0, 24, 4)]


def build(name, detector, statistics, runtime=FP32, seed=0, **settings):
    return METHODS[name](
        detector, METHODS[name].settings_type(**settings), Context(runtime, statistics, seed=seed)
    )


@pytest.mark.parametrize("kind", COMPARED)
def test_every_method_adapts_the_comparison_detectors(kind, source, batches):
    detector, images = tiny(kind, score_threshold=0), Images._make(each[:2] for each in batches[0])
    for name, settings, _ in (ADAPTING[name] for name in METHODS.names() if name in ADAPTING):
        method = method_for(name, detector, source, **settings)
        first, second = (method.step(images) for _ in range(2))
        direct = build("direct", detector, None).predict(images)
        assert not first.signals["non_finite"] and second.detections.valid.any(), name
        assert not torch.equal(method.predict(images).scores, direct.scores), name


@pytest.mark.parametrize("variant", ADAPTING)
@pytest.mark.parametrize(
    ("kind", "precision"),
    [
        ("resnet", "fp32"),
        ("swin", "fp32"),
        *((each, "bf16") for each in ("resnet", "swin", "vit", "retinanet")),
        # Where the CPU only emulates bf16, each of DETR's cases would take minutes.
        ("detr", Runtime.select("cpu").describe()["precision"]),
    ],
)
def test_only_its_own_part_moves_and_predictions_come_first(
    variant, kind, precision, trained, source, batches
):
    name, settings, may_move = ADAPTING[variant]
    detector = {
        "resnet": lambda: trained,
        "swin": lambda: tiny_detector("swin-mini"),
        "vit": lambda: tiny_detector("vit-mini"),
        "retinanet": lambda: tiny_retinanet(score_threshold=0),
        "detr": lambda: Detr(tiny_stock_detr()),
    }[kind]()
    runtime, original = Runtime.select("cpu", precision), copy.deepcopy(detector.state_dict())
    if kind in ("swin", "vit") and name in ("norm", "dua"):
        with pytest.raises(InputError, match="works on batch norms, and the backbone has none"):
            method_for(name, detector, source, runtime)
        return
    method = method_for(name, detector, source, runtime, **settings)
    before, expected = copy.deepcopy(method.detector.state_dict()), method.predict(batches[0])
    steps = [method.step(images) for images in batches[:2]]
    assert steps[0].updated == (method.trained_parameters > 0) and not steps[0].signals["non_finite"]

    # The same kernels run with and without gradients, except for attention.
    tolerance = EXACT if kind == "resnet" else {"rtol": 0, "atol": 1e-4 if precision == "fp32" else 0.05}
    torch.testing.assert_close(steps[0].detections.scores, expected.scores, **tolerance)
    if name not in ("norm", "dua", "equalise"):
        direct = build("direct", detector, None, runtime).step(batches[0]).detections.scores
        folded = not method.reads_backbone_layers()
        tolerance = tolerance if folded else {"rtol": 0, "atol": 1e-3 if precision == "fp32" else 0.15}
        torch.testing.assert_close(expected.scores[:, :3], direct[:, :3], **tolerance)
    moved = {
        key for key, tensor in method.detector.state_dict().items() if not torch.equal(tensor, before[key])
    }
    assert bool(moved) == bool(may_move) and all(
        re.match(rf"(stages|model\.backbone)\..*({may_move})", key) for key in moved
    )
    torch.testing.assert_close(detector.state_dict(), original, **EXACT)


def test_every_method_is_under_contract():
    assert {name for name, _, _ in ADAPTING.values()} == set(METHODS.names()) - {"direct"}


@pytest.mark.parametrize("variant", [name for name in ADAPTING if name != "norm"])
def test_a_batch_that_gives_nan_is_reported_and_leaves_no_trace(variant, trained, source, batches):
    name, settings, _ = ADAPTING[variant]
    settings = {"dua": {"rate_decay": 1}, "equalise": settings | {"guard": False}}.get(name, settings)
    method = method_for(name, trained, source, **settings)
    for _ in range(10):  # so that Evenly-Skip is due
        method.step(batches[0])
    expected, models = (
        method.predict(batches[1]),
        [method.detector, getattr(method, "student", method.detector)],
    )
    hooks = [
        each.backbone.register_forward_pre_hook(lambda _, given: given[0] * torch.nan) for each in models
    ]
    before = copy.deepcopy([parameter for parameter in method.state.parameters() if parameter.requires_grad])
    assert method.step(batches[2]).signals["non_finite"]
    for hook in hooks:
        hook.remove()
    assert all(tensor.isfinite().all() for tensor in method.state_dict().values())
    torch.testing.assert_close(
        [each for each in method.state.parameters() if each.requires_grad], before, **EXACT
    )
    if name not in ("mean-teacher", "equalise"):  # whose teacher, or view of the images, still moves
        torch.testing.assert_close(method.predict(batches[1]), expected, **EXACT)


def test_a_model_that_diverges_is_reported(trained, source, caplog):
    method = method_for("align", trained, source, lr=1e12, clip_norm=None)
    (domain,) = run_stream(method, [Segment("night", scenes(24, time_of_day="night"))])
    assert domain.non_finite_steps >= 3 and "night: " in caplog.text and "NaN or infinity" in caplog.text


@pytest.mark.parametrize("variant", ADAPTING)
def test_a_segment_that_resets_starts_from_the_source_model(variant, trained, source):
    name, settings, _ = ADAPTING[variant]
    night = scenes(12, time_of_day="night")
    stream = [Segment("first", night), Segment("again", night), Segment("anew", night, reset=True)]
    first, again, anew = (
        np.column_stack(each.predictions)
        for each in run_stream(method_for(name, trained, source, **settings), stream)
    )
    assert np.array_equal(first, anew) and np.array_equal(first, again) == (name == "norm")


@pytest.mark.parametrize("variant", ["direct", *ADAPTING])
def test_state_resumes_resets_and_survives_a_warm_up(variant, trained, source, batches):
    name, settings, _ = ADAPTING.get(variant, ("direct", {}, ""))
    method = method_for(name, trained, source, **settings)
    first = [method.step(images) for images in batches[:3]]
    saved = safetensors.torch.save(method.state_dict())
    rest = [method.step(images) for images in batches[3:]]

    resumed = method_for(name, trained, source, seed=1, **settings)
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
