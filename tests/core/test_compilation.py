"""The CUDA path's compilation, as far as a CPU can show it."""

import functools

import pytest
import torch

from ctaod_core.adaptation.method import Context
from ctaod_core.adaptation.methods.align import Align, AlignSettings
from ctaod_core.compilation import CheckedCompile
from ctaod_core.runtime import Runtime
from support import FP32, labelled_batch, method_for, scenes


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def assert_compiled_adaptation_matches(trained, statistics):
    night = scenes(11, time_of_day="dusk")
    plain = Align(trained, AlignSettings(), Context(FP32, statistics))
    compiled = Align(
        trained, AlignSettings(), Context(Runtime.select("cpu", "fp32", compiles=True), statistics)
    )
    for rows in (range(4), range(4, 8), range(8, 11)):  # the last batch has another shape
        images, _ = labelled_batch(night, rows)
        ours, theirs = compiled.step(images), plain.step(images)
        torch.testing.assert_close(ours.signals, theirs.signals, rtol=1e-2, atol=1e-4)
        torch.testing.assert_close(ours.detections.scores, theirs.detections.scores, rtol=0, atol=1e-3)
    assert compiled.is_compiled
    torch.testing.assert_close(compiled.trained.state_dict(), plain.trained.state_dict(), rtol=0, atol=1e-5)


def test_the_adapting_step_is_one_graph_with_its_backward_pass(trained, statistics, monkeypatch):
    monkeypatch.setattr(
        torch, "compile", functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    )
    assert_compiled_adaptation_matches(trained, statistics)


@pytest.mark.slow
def test_the_adapting_step_runs_under_inductor(trained, statistics):
    assert_compiled_adaptation_matches(trained, statistics)


@pytest.mark.parametrize("name", ["dua", "actmad", "mean-teacher", "equalise"])
def test_a_baselines_step_is_captured_whole(name, trained, source, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager", fullgraph=True))
    plain, compiled = (
        method_for(name, trained, source, Runtime.select("cpu", "fp32", each)) for each in (False, True)
    )
    for rows in (range(4), range(4, 8)):
        images, _ = labelled_batch(scenes(8, weather="fog"), rows)
        torch.testing.assert_close(compiled.step(images), plain.step(images))
    assert compiled.is_compiled


@pytest.mark.parametrize("fault", [None, "sees", "learns"])
def test_graphs_that_differ_from_the_eager_step_are_dropped(fault, trained, statistics, monkeypatch, caplog):
    """A stand-in replays what a GPU would."""
    method, (images, _) = (
        Align(trained, AlignSettings(), Context(FP32, statistics)),
        labelled_batch(scenes(4), [0, 1]),
    )
    graphs, recorded = method._graphs, []
    graphs.is_enabled = True

    def run(images, look, learn):
        is_replay = graphs.is_enabled and bool(recorded)
        recorded.extend([look] * graphs._is_recording)
        seen = look(images._replace(pixels=images.pixels // 4) if is_replay and fault == "sees" else images)
        return seen, lambda: None if is_replay and fault == "learns" else learn(seen)

    monkeypatch.setattr(graphs, "run", run)
    before = method.state_dict()
    method.warm_up(images)
    assert (method.execution == "eager") == bool(fault) == ("Not using CUDA graphs" in caplog.text)
    torch.testing.assert_close(method.state_dict(), before, rtol=0, atol=0)


def test_a_graph_for_a_later_shape_is_checked_too(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function: lambda x: function(x) * len(x))
    checked = CheckedCompile(lambda x: x + 1, lambda result: result, enabled=True)
    assert checked(torch.ones(1)).tolist() == [2] and checked.is_compiled
    assert checked(torch.ones(2)).tolist() == [2, 2] and not checked.is_compiled


def _failing(function):
    raise RuntimeError("no compiler")


@pytest.mark.parametrize(
    "compiler",
    [
        _failing,
        lambda function: lambda x: 2 * function(x),
        lambda function: lambda x: 2 * function(x) - function(x).detach(),  # right values, wrong gradient
    ],
)
def test_a_failing_or_wrong_compilation_is_not_used(compiler, monkeypatch, caplog):
    monkeypatch.setattr(torch, "compile", compiler)
    weight = torch.ones(3, requires_grad=True)
    checked = CheckedCompile(lambda x: x * weight, lambda result: result, [weight], enabled=True)
    assert checked(torch.tensor(2.0)).tolist() == [2, 2, 2]
    assert not checked.is_compiled
    assert "Not using the compiled step" in caplog.text
