"""Trials that share their work, or continue from a checkpoint, give what each would give alone."""

import json
import shutil
from contextlib import contextmanager

import numpy as np
import pytest

from ctaod_core.adaptation import loop
from ctaod_core.adaptation.methods.align import Align
from ctaod_core.data.streams import Segment
from ctaod_platform.stages.sharing import run_together
from ctaod_platform.stages.trial_files import read_predictions, steps_file
from ctaod_platform.store import Store
from support import method_for, planned, run_family, scenes

STREAM = "streams=[{name: s, dataset: coco, domains: [clean, {name: contrast, reset: true}, clean]}]"
GRID = "search={tau1: [0.01, 0.02, 3, inf], tau2: [1.5, inf]}"
BATCHES = 18


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only as a method works: 1 for a forward pass, and 2 for an update."""

    class Clock:
        now = 1.0

        def perf_counter(self):
            return self.now

    own = Clock()
    monkeypatch.setattr(loop, "time", own)
    for original, cost in ((Align.step, 1), (Align._learn, 2)):

        def costing(*arguments, original=original, cost=cost):
            own.now += cost
            return original(*arguments)

        monkeypatch.setattr(Align, original.__name__, costing)
    return own


def family(workspace, store, *settings):
    study = planned(
        "sweep_skip", json.loads((workspace / "sweep.yaml").read_text()), store, STREAM, *settings
    )
    for stage in (*study.plan.missing_shards(), *study.plan.missing_statistics()):
        stage.build(study.plan.store)
    groups = list(iter(study.search.take_family, []))
    return [group for group in groups if group[0].method == "align-skip"], study.plan.streams["s"]


def outcome(store, trial, result):
    """All that must not depend on how a trial was run. With the test's clock, that includes its FPS."""
    metrics = {name: value for name, value in result["metrics"].items() if name != "peak_memory_mb"}
    del metrics["warmup_seconds"]
    boxes = [np.column_stack(read_predictions(store, trial.id, n)).tolist() for n in range(3)]
    steps = store.read_table(steps_file(trial.id)).to_pylist()
    return (
        metrics,
        boxes,
        [{k: v for k, v in step.items() if v is not None} for step in steps],
        result["params"],
    )


def alone(trial, stream, store):
    shutil.rmtree(store.path(f"trials/{trial.id}"), ignore_errors=True)
    result = run_family([trial], stream, store)[trial.id]
    assert result["shared_steps"] == 0
    return outcome(store, trial, result)


@pytest.mark.parametrize(
    "method", ["{ema_rate: 0.2}", "{ema_rate: 0.2, while_skipping: pause, forced_period: 4}"]
)
def test_shared_work_changes_no_result_and_no_fps(workspace, tmp_path, clock, method):
    (trials,), stream = family(workspace, tmp_path, GRID, f"method={method}")
    results = run_family(trials, stream, store := Store(str(tmp_path)))
    shared = [result["shared_steps"] for result in results.values()]
    assert (
        len(trials) == 8 and 0 in shared and BATCHES in shared and any(0 < each < BATCHES for each in shared)
    )
    assert not list(tmp_path.rglob("checkpoint*"))
    for trial in trials:
        metrics = results[trial.id]["metrics"]
        assert metrics["fps"] == pytest.approx(4 * BATCHES / (BATCHES + 2 * metrics["backward_steps"]))
        assert outcome(store, trial, results[trial.id]) == alone(trial, stream, store)


def test_only_the_thresholds_may_differ_within_a_family(workspace, tmp_path):
    groups, _ = family(workspace, tmp_path, "search={tau1: [2, 3], lr: [0.1, 0.2]}", "seeds=[0, 1]")
    assert [len(group) for group in groups] == [2] * 4
    assert all(len({(trial.seed, trial.settings.lr) for trial in group}) == 1 for group in groups)


@pytest.mark.parametrize("images", [20, 40])
def test_a_family_that_was_killed_goes_on_from_its_checkpoints(workspace, tmp_path, clock, images):
    settings = "search={tau1: [inf, 3, 0.01, 0.02], tau2: inf}", "resources.checkpoint_seconds=0"
    (trials,), stream = family(workspace, tmp_path, *settings, "method={ema_rate: 0.2}")

    seen = []

    def die(news):
        if news.images == images and not news.parted:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_together(trials, stream, store := Store(str(tmp_path)), die)
    images += 4
    with pytest.raises(KeyboardInterrupt):
        run_together(trials, stream, store, lambda news: seen.append(news.images) or die(news))
    assert set(seen) <= {images - 4, images}
    results = run_family(trials, stream, store)
    for trial in trials:
        assert outcome(store, trial, results[trial.id]) == alone(trial, stream, store)


def test_waiting_for_a_shared_device_is_not_timed(trained, source, clock):
    events = []

    @contextmanager
    def turn():
        clock.now += 1000
        events.append("taken")
        yield
        events.append("given back")

    run = loop.StreamRun(method_for("align", trained, source), device_lock=turn())
    assert run.domain(Segment("clean", scenes(8)), events.append).seconds == 6
    assert events == ["taken", 4, 4, "given back"]
