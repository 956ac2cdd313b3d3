"""The sweep job with embedded Ray and SQLite MLflow."""

import json
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest
from mlflow import MlflowClient

from ctaod_dashboards.tradeoff import trial_label
from ctaod_platform.cli import main
from support import ROOT, free_port, quiet_environment, run, run_job

STREAMS = """streams=
- {name: noisy, dataset: coco, domains: [gaussian_noise, clean]}
- {name: foggy, dataset: coco, domains: [fog]}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sweep")


@pytest.fixture(scope="module")
def sweep(workspace, folder):
    def again(store=folder / "store", **options):
        arguments = [
            "--config",
            workspace / "sweep.yaml",
            "--store",
            store,
            "--set",
            STREAMS,
            "search.tau1=[0.2,inf]",
        ]
        return run_job("sweep_skip", *arguments, home=folder / "home", **options)

    return again


@pytest.fixture(scope="module")
def result(sweep):
    return sweep()


def mlflow_runs(store, experiment="sweep"):
    client = MlflowClient(f"sqlite:///{store}/mlflow.db")
    return client, client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def test_every_setting_runs_on_every_stream(result):
    updates = {
        (trial["params"]["stream"], trial["params"]["method"], trial["params"].get("tau1")): trial["metrics"][
            "backward_steps"
        ]
        for trial in result["trials"]
    }
    assert len(updates) == len({trial["id"] for trial in result["trials"]}) == 10
    noisy = {key[1:]: steps for key, steps in updates.items() if key[0] == "noisy"}
    assert any(trial["shared_steps"] for trial in result["trials"])
    assert 0 < noisy.pop(("align-skip", 0.2)) < 12
    assert noisy == {
        ("direct", None): 0,
        ("align", None): 12,
        ("evenly-skip", None): 4,
        ("align-skip", "inf"): 0,
    }
    report = Path(result["report"]).with_suffix(".md").read_text()
    assert (
        "Pareto front" in report
        and f"tau2={result['recommended']['tau2']}" in report.partition("Recommended")[2]
    )


def test_a_trial_of_the_sweep_equals_the_adapt_command(result, workspace, capfd):
    (trial,) = [
        trial
        for trial in result["trials"]
        if trial["params"]["stream"] == "foggy" and trial["params"]["method"] == "align"
    ]
    coco, model = str(workspace / "coco"), str(workspace / "model.safetensors")
    assert (
        main(
            [
                *("adapt", "--method", "align"),
                "--detector",
                model,
                "--source",
                coco,
                "--target",
                coco,
                "--domains",
                "fog",
                "--json",
                "--set",
                "device=cpu",
            ]
        )
        == 0
    )
    assert json.loads(capfd.readouterr().out)["mAP"] == pytest.approx(trial["metrics"]["mAP"], abs=2e-3)


def test_mlflow_has_a_parent_and_a_complete_child_per_trial(result, folder):
    client, runs = mlflow_runs(folder / "store")
    (parent,) = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    children = {run.data.tags["ctaod.trial"]: run for run in runs if run is not parent}
    assert {run.info.status for run in runs} == {"FINISHED"}
    artifacts = {artifact.path for artifact in client.list_artifacts(parent.info.run_id)}
    assert artifacts == {"report.html", "report.md", "optuna.log", "figures", "tables"}
    assert f"tau1={result['recommended']['tau1']}" in parent.data.tags["mlflow.note.content"]
    assert len(children) == len(runs) - 1 == len(result["trials"])
    for trial in result["trials"]:
        child = children[trial["id"]]
        assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert [each.dataset.name for each in child.inputs.dataset_inputs] == [trial["params"]["stream"]]
        assert child.data.params == {name: str(value) for name, value in trial["params"].items()}
        assert {name: child.data.metrics[name] for name in trial["metrics"]} == trial["metrics"]
        assert child.data.metrics["stream/updates"] == trial["metrics"]["backward_steps"]
        assert {
            "mAP",
            "fps",
            "peak_memory_mb",
            "forward_steps",
            f"mAP/{trial['domains'][0]['name']}",
        } <= trial["metrics"].keys()
        if trial["params"]["method"] == "align-skip":
            for curve in ("image_loss", "gap_ratio", "rise_ratio"):
                steps = sorted(
                    point.step for point in client.get_metric_history(child.info.run_id, f"stream/{curve}")
                )
                assert steps == list(range(trial["metrics"]["forward_steps"]))


def test_a_second_run_repeats_nothing(result, sweep, folder):
    again = sweep()
    assert all(trial["cached"] for trial in again["trials"]) and not any(
        trial["cached"] for trial in result["trials"]
    )
    assert [trial["metrics"] for trial in again["trials"]] == [trial["metrics"] for trial in result["trials"]]
    assert len(mlflow_runs(folder / "store")[1]) == 11
    assert not list((folder / "store/jobs").iterdir())


def test_a_dead_tracking_server_loses_nothing_and_mlflow_is_rebuilt_from_the_store(
    result, sweep, folder, tmp_path
):
    shutil.copytree(folder / "store", tmp_path / "store", ignore=shutil.ignore_patterns("mlflow*"))
    unreachable = sweep(tmp_path / "store", MLFLOW_TRACKING_URI=f"http://127.0.0.1:{free_port()}")
    assert len(unreachable["trials"]) == 10 and not (tmp_path / "store/mlflow.db").exists()
    sweep(tmp_path / "store")
    assert len(mlflow_runs(tmp_path / "store")[1]) == 11


@pytest.mark.slow
def test_failed_trials_give_status_one_and_spare_the_others(workspace, tmp_path):
    arguments = ["--config", workspace / "sweep.yaml", "--store", tmp_path / "store"]
    too_few = "method={gap: first-20, source_images: 12}"
    result = run_job("sweep_skip", *arguments, "--set", too_few, home=tmp_path / "home", status=1)
    assert [trial["status"] for trial in result["trials"]] == ["finished"] * 3 + ["failed"] * 2
    assert "needs more than 20 source images" in Path(result["report"]).read_text()
    statuses = sorted(run.info.status for run in mlflow_runs(tmp_path / "store")[1])
    assert statuses == ["FAILED"] * 3 + ["FINISHED"] * 3


@pytest.mark.slow
def test_running_out_of_memory_fails_only_those_trials(workspace, tmp_path):
    """Under a limit of 5 GB a process, with a batch whose pixels alone take more."""
    job = [sys.executable, "jobs/sweep_skip.py", "--json", "--config", workspace / "sweep.yaml"]
    sizes = "--set", "search={tau1: 2, short_side: [128, 4096]}", "run.batch_size=20", "evenly_skip=[]"
    command = ["prlimit", f"--data={5 * 10**9}", *job, "--store", tmp_path / "store", *sizes]
    trials = json.loads(run(command, quiet_environment(tmp_path / "home"), status=1).stdout)["trials"]
    ends = Counter((trial["params"]["short_side"], trial["status"]) for trial in trials)
    assert ends == {(128, "finished"): 3, (4096, "failed"): 3}
    assert all("out of memory; lower the batch size" in each["error"] for each in trials if "error" in each)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_process_and_no_stale_run(number, workspace, tmp_path, command):
    store, longer = tmp_path / "store", ("--set", "streams.0.rounds=100")
    job = [sys.executable, "jobs/sweep_skip.py", "--config", workspace / "sweep.yaml", "--store", store]
    with psutil.Popen([*job, *longer], env=quiet_environment(tmp_path / "home"), cwd=ROOT) as driver:
        while not any(store.glob("trials/*/predictions-3.parquet")):
            assert driver.poll() is None
            time.sleep(0.2)
        started = driver.children(recursive=True)
        driver.send_signal(number)
        assert driver.wait(15) == (-number if number == signal.SIGKILL else 128 + number)
    left = psutil.wait_procs(started, 15 if number == signal.SIGKILL else 2)[1]
    if number == signal.SIGKILL:  # Ray's two agents try for a minute to report to the dead head
        assert sum(each.status() != psutil.STATUS_ZOMBIE for each in left) <= 2
        left = psutil.wait_procs(left, 65)[1]
    assert [each.cmdline() for each in left if each.status() != psutil.STATUS_ZOMBIE] == []
    if number == signal.SIGKILL:
        assert [run.info.status for run in mlflow_runs(store)[1]] == ["RUNNING"]
        command("track", "--store", store)
    assert [run.info.status for run in mlflow_runs(store)[1]] == ["KILLED"]


@pytest.mark.slow
def test_rounds_wait_for_each_other_and_a_pruned_trial_is_recorded_as_pruned(workspace, tmp_path):
    ruinous = "search={lr: [1e-4, 1e9]}", "method={tau1: 0, clip_norm: null}", "evenly_skip=[]"
    arguments = ["--config", workspace / "sweep.yaml", "--store", tmp_path / "store", "--set", *ruinous]
    validation = (
        "validation={name: other, dataset: {path: coco, split: train, limit: 24}, domains: 'clean,fog'}"
    )
    result = run_job("sweep_skip", *arguments, validation, "prune=0.05", home=tmp_path / "home")
    (pruned,) = [trial for trial in result["trials"] if trial["status"] != "finished"]
    assert result["selection"] == "validation" and result["recommended"]["varied"] == {"lr": 1e-4}
    (run,) = [run for run in mlflow_runs(tmp_path / "store")[1] if run.info.status != "FINISHED"]
    assert (run.info.status, run.data.tags["status"]) == ("KILLED", pruned["status"]) == ("KILLED", "pruned")
    assert "NaN" in run.data.tags["warning"] and run.data.tags["role"] == "validation"


def test_the_link_that_ui_prints_opens_the_comparison(result, folder, tab):
    port = free_port()
    command = [sys.executable, "-m", "ctaod_platform", "ui", "--store", folder / "store", "--port", str(port)]
    environment = quiet_environment(folder / "home")
    with subprocess.Popen(command, env=environment, cwd=folder, stderr=subprocess.PIPE, text=True) as server:
        try:
            link = next(line.strip() for line in server.stderr if "/#/experiments/" in line)
            next(line for line in server.stderr if "startup complete" in line)
            page = tab(link, allowed=f"http://127.0.0.1:{port}/", width=2600)
            page.get_by_text("10 matching runs").wait_for(timeout=60_000)
            names = page.locator(".ag-row [col-id*='Run Name']")
            names.nth(9).wait_for()
            assert {name.splitlines()[-1].strip() for name in names.all_inner_texts()} == set(
                map(trial_label, result["trials"])
            )
            headers = page.locator(".ag-header-cell").all_inner_texts()
            assert {"mAP", "fps", "peak_memory_mb", "tau1", "stream"} <= {each.strip() for each in headers}
        finally:
            server.terminate()


@pytest.mark.slow
def test_the_default_sweep(tmp_path):
    done = run(
        [sys.executable, ROOT / "jobs/sweep_skip.py", "--store", tmp_path / "store"],
        quiet_environment(tmp_path / "home"),
    )
    assert (
        "synthetic" in done.stdout
        and "Pareto front" in done.stdout
        and "tau1=" in done.stdout.partition("Recommended")[2]
    )
    result = run_job("sweep_skip", "--store", tmp_path / "store", home=tmp_path / "home")
    shares = sorted(
        trial["metrics"]["update_share"]
        for trial in result["trials"]
        if (trial["params"]["method"], trial["params"]["stream"]) == ("align-skip", "synthetic-validation")
    )
    assert result["synthetic"] and len(shares) >= 12
    assert shares[0] < 0.05 and shares[-1] > 0.9 and any(0.2 < share < 0.7 for share in shares)
    assert result["trials"][0]["domains"][-1]["AP50"] > 0.8


@pytest.mark.slow
def test_the_other_default_jobs(tmp_path):
    for job, rows in (("benchmark_adaptation", 7), ("sweep_adaptor", 9)):
        result = run_job(job, "--store", tmp_path / "store", home=tmp_path / "home", timeout=1200)
        assert result["synthetic"] and len(result["rows"]) == rows
        assert all(cell["mAP"] > 0.1 for row in result["rows"] for cell in row["streams"].values())
