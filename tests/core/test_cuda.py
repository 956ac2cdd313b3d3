"""On a GPU, everything gives what it gives on a CPU, and a replayed graph what the eager step does."""

import copy
import io
import itertools
from functools import partial

import pytest
import torch

from ctaod_core.adaptation.loop import run_stream
from ctaod_core.adaptation.method import Context
from ctaod_core.adaptation.methods import METHODS
from ctaod_core.data.batching import pad_images
from ctaod_core.data.streams import Segment
from ctaod_core.detectors import nms
from ctaod_core.detectors.detr import Detr
from ctaod_core.generalization.objectives import OBJECTIVES
from ctaod_core.graphs import Graphs
from ctaod_core.runtime import Runtime
from ctaod_core.training.batches import TrainingBatches
from ctaod_core.training.loop import Trainer
from ctaod_core.training.settings import TrainingSettings
from support import (
    COMPARED,
    FP32,
    TINY_TRAINING,
    method_for,
    scenes,
    tiny,
    tiny_detector,
    tiny_retinanet,
    tiny_stock_detr,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

EAGER_SETTINGS = {
    "equalise": {"min_shift": -9},
    "align": {"ema_rate": 0.5},
    "align-skip": {"ema_rate": 0.5, "tau1": "inf", "tau2": "inf", "forced_period": 2},
    "evenly-skip": {"ema_rate": 0.5, "every": 2},
}
OTHER_DETECTORS = {
    "swin": lambda: tiny_detector("swin-mini"),
    "vit": lambda: tiny_detector("vit-mini"),
    "retinanet": lambda: tiny_retinanet(score_threshold=0),
    **{kind: partial(tiny, kind, score_threshold=0) for kind in COMPARED},
    "detr": lambda: Detr(tiny_stock_detr()),
}


def on_gpu(precision="fp32"):
    return Runtime.select("cuda", precision, compiles=False)


@pytest.fixture(autouse=True)
def _without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(scope="module")
def batches():
    """Of three shapes by turns, with no padding: a CPU would leave that out."""
    dusk, sizes = scenes(24, time_of_day="dusk"), itertools.cycle([(192, 128), (128, 160), (256, 192)])
    return [
        pad_images([dusk.image(row).resize(size) for row in range(start, start + 4)])
        for start, size in zip(range(0, 24, 4), sizes, strict=False)
    ]


def outcome(method, batches, *, warm=False):
    steps = []
    for images in (each.to(method.runtime.device) for each in batches):
        if warm:
            method.warm_up(images)
        steps.append(method.step(images))
    scores = torch.stack([step.detections.scores[:, :3].cpu() for step in steps])
    signals = [{name: float(value) for name, value in step.signals.items()} for step in steps]
    return scores, [step.updated for step in steps], signals


def assert_same(found, expected, tolerance):
    torch.testing.assert_close(found[0], expected[0], rtol=0, atol=tolerance)
    torch.testing.assert_close(found[1:], expected[1:], rtol=5 * tolerance, atol=1e-4)


def test_the_nms_kernel_is_used():
    assert nms.kernel_agrees(on_gpu().device)


@pytest.mark.parametrize("name", METHODS.names())
def test_a_replayed_method_matches_the_cpu(name, trained, source, batches):
    settings = EAGER_SETTINGS.get(name, {})
    expected = outcome(method_for(name, trained, source, FP32, **settings), batches)
    method = method_for(name, trained, source, on_gpu(), **settings)
    assert_same(outcome(method, batches, warm=True), expected, 0.01)
    assert method.execution == "CUDA graphs"


@pytest.mark.parametrize("name", ["direct", "align", "align-skip", "actmad", "mean-teacher", "equalise"])
@pytest.mark.parametrize("kind", OTHER_DETECTORS)
def test_every_detector_replays_in_bf16(kind, name, source, batches):
    method = method_for(name, OTHER_DETECTORS[kind](), source, on_gpu("bf16"), **EAGER_SETTINGS.get(name, {}))
    expected = outcome(method, batches)
    method.reset()
    assert_same(outcome(method, batches, warm=True), expected, 0.05)
    assert method.execution == "CUDA graphs"


def test_a_stream_scores_as_on_the_cpu(trained, statistics):
    kind, stream = METHODS["align"], [Segment("dusk", scenes(202, time_of_day="dusk"))]
    cpu, gpu = (
        next(run_stream(kind(trained, kind.settings_type(), Context(runtime, statistics)), stream))
        for runtime in (FP32, on_gpu("bf16"))
    )
    assert cpu.scores["mAP"] > 0.1 and gpu.scores["mAP"] == pytest.approx(cpu.scores["mAP"], abs=0.005)


@pytest.mark.parametrize("name", OBJECTIVES.names())
def test_an_objective_gives_the_cpus_losses_and_resumes(name, trained, source):
    settings = TrainingSettings(**TINY_TRAINING, steps=4)

    def trainer(runtime):
        batches = TrainingBatches([source], [1], settings, 128)
        return Trainer(copy.deepcopy(trained), batches, settings, runtime, name)

    cpu, gpu, resumed = trainer(FP32), trainer(on_gpu()), trainer(on_gpu("bf16"))
    found, expected = (next(each.steps()).losses for each in (gpu, cpu))
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0.01, check_device=False)
    torch.save(gpu.state_dict(), file := io.BytesIO())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True))
    assert [step.done for step in resumed.steps()] == [2, 3, 4]
    assert all(weight.isfinite().all() for weight in resumed.detector.state_dict().values())


def test_a_step_that_waits_for_the_device_runs_eagerly(batches, caplog):
    graphs, images = Graphs(on_gpu().device), batches[0].to(on_gpu().device)
    with graphs.recording(), torch.no_grad():
        seen, _ = graphs.run(images, lambda own: own.sizes * int(own.sizes[0, 0]), lambda seen: None)
    assert seen[0].tolist() == [128 * 128, 128 * 192] and "Not using CUDA graphs" in caplog.text
    assert not graphs.is_enabled and torch.rand(2, device=seen.device).isfinite().all()
