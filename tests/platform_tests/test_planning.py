"""Stage keys, the store and the search, without Ray."""

import json
import re
import shutil

import pytest

from ctaod_core.errors import InputError
from ctaod_core.settings import parse_settings
from ctaod_platform.cli import main
from ctaod_platform.commands.run import study_config
from ctaod_platform.config import read_config
from ctaod_platform.jobs import JOBS
from ctaod_platform.stages.trial_files import result_file
from ctaod_platform.store import Store
from support import ROOT, planned, scenes


@pytest.fixture
def plan(workspace, tmp_path):
    def study(*settings, store="store"):
        return planned("sweep_skip", read_config(workspace / "sweep.yaml"), tmp_path / store, *settings)

    return study


def ids(study):
    return {(trial.method, *trial.varied.values()): trial.id for trial in study.known_trials}


def changed_methods(before, after):
    return {key[0] for key, trial_id in ids(before).items() if trial_id not in ids(after).values()}


def drive(study, score=lambda trial: 0.5, stop_after=None):
    """Finishes the trials with made-up results. Returns those that had to run."""
    ran = []
    while len(ran) != stop_after and (trial := study.search.take()):
        result = {"metrics": {"mAP": score(trial), "fps": 1.0, "update_share": 1.0}}
        study.plan.store.write_json(result_file(trial.id), result)
        study.search.finish(trial.id, result)
        ran.append(trial)
    return ran


def test_ids_are_the_same_in_any_store_and_from_any_path(plan, workspace, tmp_path):
    shutil.copytree(workspace, tmp_path / "copy")
    moved = [f"data_root={tmp_path}/copy", f"detector={tmp_path}/copy/model.safetensors", "name=other"]
    assert ids(plan(*moved, "search.tau1=['1.10', .inf]", "method.r=32", store="other")) == ids(plan())


ADAPTING = {"align", "align-skip", "evenly-skip"}


@pytest.mark.parametrize(
    ("setting", "methods"),
    [
        ("method.gap_factor=2", {"align-skip"}),
        ("method.lr=0.1", ADAPTING),
        ("source={path: coco, limit: 30}", ADAPTING),
        ("streams.0.severity=2", {"direct", *ADAPTING}),
        ("streams.0.seed=2", {"direct", *ADAPTING}),
        ("streams.0.domains=[clean,gaussian_noise]", {"direct", *ADAPTING}),
        ("run.short_side=96", {"direct", *ADAPTING}),
        ("resources.compile=true", {"direct", *ADAPTING}),
        ("seeds=1", {"direct", *ADAPTING}),
    ],
)
def test_a_change_gives_new_ids_to_the_trials_it_affects(plan, setting, methods):
    assert changed_methods(plan(), plan(setting)) == methods


@pytest.mark.parametrize("file", ["coco/val2017/3.png", "model.safetensors"])
def test_a_changed_file_never_gets_an_old_result(plan, workspace, tmp_path, file):
    shutil.copytree(workspace, tmp_path / "copy")
    settings = [f"data_root={tmp_path}/copy", f"detector={tmp_path}/copy/model.safetensors"]
    before, path = plan(*settings), tmp_path / "copy" / file
    path.write_bytes(
        scenes(1, seed=5).encoded(0) if file.endswith("png") else path.read_bytes()[:-4] + b"\1\0\0\0"
    )
    assert changed_methods(before, plan(*settings)) == {"direct", *ADAPTING}


def test_a_grid_runs_each_trial_once_with_baselines_for_each_r(plan):
    ran = drive(plan("search.r=[4,8]", "seeds=[0,1]"))
    counts = {method: sum(trial.method == method for trial in ran) for method in ("direct", *ADAPTING)}
    assert counts == {"direct": 2, "align": 4, "evenly-skip": 4, "align-skip": 8}
    assert len({trial.id for trial in ran}) == len(ran)
    wider = drive(plan("search.r=[4,8]", "seeds=[0,1]", "search.tau2=[inf,2]"))
    assert [trial.varied["tau2"] for trial in wider] == [2] * 8


def test_a_sampled_search_resumes_without_repeats_and_learns(plan):
    settings = [
        "sampler=tpe",
        "points=40",
        "search.tau1={low: 1, high: 100}",
        "search.r={low: 1, high: 64, log: true}",
    ]

    def score(trial):
        return -abs(trial.varied.get("tau1", 0) - 70)

    ran = drive(plan(*settings), score, stop_after=15) + drive(plan(*settings), score)
    tau1 = [trial.varied["tau1"] for trial in ran if trial.method == "align-skip"]
    assert len(set(tau1)) == len(tau1) == 40
    assert sorted(abs(value - 70) for value in tau1[-15:])[7] < 15  # the median is 25 for random points
    assert all(type(trial.settings.r) is int for trial in ran if trial.method != "direct")
    assert drive(plan(*settings), score) == []


def test_a_sampler_stops_when_a_small_space_is_used_up(plan):
    assert sum(trial.method == "align-skip" for trial in drive(plan("sampler=tpe", "points=30"))) == 2


def test_a_dry_run_lists_the_trials_and_writes_nothing(workspace, tmp_path, capfd):
    options = [
        "--config",
        str(workspace / "sweep.yaml"),
        "--store",
        str(tmp_path / "store"),
        "--dry-run",
        "--json",
    ]
    assert main(["run", "sweep_skip", *options]) == 0
    result = json.loads(capfd.readouterr().out)
    assert [trial["status"] for trial in result["trials"]] == ["planned"] * 5
    assert [stage["to_build"] for stage in result["stages"]] == [1, 0, 1, 5]
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize("path", sorted((ROOT / "jobs/configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_configs_are_valid_for_the_job_that_they_name(path):
    job = JOBS[re.search(r"jobs/(\w+)\.py", path.read_text())[1]]
    assert parse_settings(job.spec_type, study_config(path), str(path)).name == path.stem.replace("_", "-")


def test_an_interrupted_write_leaves_the_old_file(tmp_path, monkeypatch):
    store = Store(str(tmp_path / "a store é #1"))
    store.write("a/b", b"old")
    monkeypatch.setattr("os.fsync", lambda descriptor: (_ for _ in ()).throw(OSError("disk full")))
    with pytest.raises(InputError, match="disk full"):
        store.write("a/b", b"new")
    assert store.read("a/b") == b"old"
    assert [path.name for path in (tmp_path / "a store é #1/a").iterdir()] == ["b"]


def test_a_domain_may_come_again_and_a_pause_may_get_its_period_from_the_search(plan):
    study = plan(
        "streams.0.domains=[fog,clean,Fog]", "method.while_skipping=pause", "search.forced_period=[5,10]"
    )
    assert [domain.name for domain in study.plan.streams["noisy"].domains] == ["fog", "clean", "fog-2"]
    assert len(study.plan.shards) == 1
