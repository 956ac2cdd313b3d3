"""Several studies on one real Ray cluster, with their models trained side by side on Ray Train."""

import json
import os

import pytest

from ctaod_platform.commands.run import study_config
from support import ROOT, TINY_MODEL, TINY_TRAINING, run_job

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.cpu_count() < 2, reason="needs two CPUs")]
RAPT = {
    "splits": {
        "name": "synthetic-density",
        "sources": {"scenes": {"images": 40, "split": "train"}},
        "targets": {"name": "crowded", "scenes": {"images": 8, "pedestrians": 9}},
    },
    "model": {**TINY_MODEL, "score_threshold": 0},
    "training": {**TINY_TRAINING, "steps": 60},
    "search": {"clusters": 2},
    "seeds": 0,
}


def run(job, folder, values, **options):
    (folder / "config.yaml").write_text(json.dumps(values))
    arguments = "--config", folder / "config.yaml", "--store", folder / "store"
    return run_job(job, *arguments, home=folder / "home", **options)


@pytest.fixture(scope="module")
def everything(workspace, tmp_path_factory):
    skip = {**json.loads((workspace / "sweep.yaml").read_text()), "search": {"tau1": 2}, "evenly_skip": []}
    adaptor = {key: skip[key] for key in ("data_root", "detector", "source", "streams", "validation")}
    values = {
        "name": "all",
        "sweeps": {
            "skip": skip,
            "adaptor": {**adaptor, "update": "adaptors", "losses": [], "r": 4},
            "rapt": RAPT,
        },
        "chain": {
            "streams": [
                {"name": "dark", "dataset": {"scenes": {"images": 12}}, "domains": "contrast", "severity": 1}
            ]
        },
        "resources": {"device": "cpu"},
    }
    folder = tmp_path_factory.mktemp("all")
    return folder, values, run("sweep_all", folder, values)


def test_the_sweeps_share_their_common_trials_and_a_rerun_finds_them_all(everything):
    folder, values, result = everything
    assert [study["job"] for study in result["studies"]] == [
        "sweep_skip",
        "sweep_adaptor",
        "sweep_rapt",
        "benchmark_adaptation",
    ]
    assert [len(study["trials"]) for study in result["studies"]] == [3, 3, 2, 4]
    assert [trial["status"] for trial in result["trials"]] == ["finished"] * 10
    assert len(list(folder.glob("store/models/*"))) == 2 and not list(
        folder.glob("store/models/*/checkpoint*")
    )
    again = run("sweep_all", folder, values)
    assert all(trial["cached"] for trial in again["trials"]) and again["chain"] == result["chain"]


def test_the_chain_adapts_the_swept_models_and_splits_the_gain(everything):
    *_, result = everything
    scores = {
        ("rapt" in trial["params"]["stream"], trial["params"]["method"]): trial["metrics"]["mAP"]
        for trial in result["trials"]
        if trial["id"] in result["studies"][-1]["trials"]
    }
    (gains,), neither = result["chain"], scores[False, "direct"]
    expected = {
        "training": scores[True, "direct"] - neither,
        "adapting": scores[False, "align"] - neither,
        "both": scores[True, "align"] - neither,
    }
    expected["excess"] = expected["both"] - expected["training"] - expected["adapting"]
    assert {name: gains[name]["mean"] for name in expected} == pytest.approx(expected, abs=1e-6) and expected[
        "training"
    ]


def test_mlflow_shows_each_splits_scores_and_rapts_curves(everything):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{everything[0]}/store/mlflow.db")
    runs = {
        each.info.run_name: each
        for each in client.search_runs([client.get_experiment_by_name("all-rapt").experiment_id])
    }
    assert runs.keys() == {"all-rapt", "plain on synthetic-density", "rapt clusters=2 on synthetic-density"}
    rapt, shown = runs["rapt clusters=2 on synthetic-density"], ["mAP", "miss_rate", "fps", "peak_memory_mb"]
    assert {*shown, "weight_spread", "miss_rate_heavy/crowded"} <= rapt.data.metrics.keys()
    assert {f"synthetic-density/{name}" for name in shown} == runs["all-rapt"].data.metrics.keys()
    spreads = [point.value for point in client.get_metric_history(rapt.info.run_id, "train/weight_spread")]
    assert len(spreads) == 60 and rapt.data.metrics["weight_spread"] == pytest.approx(
        sum(spreads) / 60, rel=1e-4
    )


def test_two_workers_each_on_two_cpus_do_not_deadlock_and_a_diverged_model_fails_alone(tmp_path):
    values = {key: value for key, value in RAPT.items() if key != "search"} | {
        "training": {**TINY_TRAINING, "steps": 4},
        "rows": ["plain", {"name": "wild", "objectives": "rapt", "settings": {"lr": 1e30}}, "rapt"],
        "resources": {"training_workers": 2},
    }
    result = run("benchmark_generalization", tmp_path, values, status=1)
    assert [trial["status"] for trial in result["trials"]] == ["finished", "failed", "finished"]
    assert "diverged" in result["trials"][1]["error"] and result["splits"][0]["without_result"] == ["wild"]


def test_the_full_config_plans_every_sweep_on_the_papers_datasets(paper_data, tmp_path, command):
    values = study_config(ROOT / "jobs/configs/everything.yaml") | {
        "data_root": str(paper_data),
        "resources": {},
    }
    (tmp_path / "config.yaml").write_text(json.dumps(values))
    result = command(
        "run", "sweep_all", "--config", tmp_path / "config.yaml", "--store", tmp_path, "--dry-run"
    )
    assert [len(study["trials"]) for study in result["studies"][2:]] == [10 * 13 * 3, 2 * 3 * 3]


@pytest.mark.parametrize("job", ["sweep_rapt", "sweep_all"])
def test_the_default_sweep(job, tmp_path):
    result = run_job(job, "--store", tmp_path / "store", home=tmp_path / "home", timeout=3000)
    assert result["synthetic"] and {trial["status"] for trial in result["trials"]} == {"finished"}
    trained = [trial["metrics"] for trial in result["trials"] if "split" in trial["params"]]
    assert len(trained) == 8 and all(each["held_out_mAP"] > 0.3 for each in trained)
    assert job == "sweep_rapt" or len(result["chain"]) == 2
