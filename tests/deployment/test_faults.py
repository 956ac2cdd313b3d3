"""Whatever dies, the same command ends with the results of an undisturbed sweep, each of them once."""

import random
import re
import signal
import time
from collections import Counter

import optuna
import pytest
from mlflow import MlflowClient
from optuna.storages.journal import JournalFileBackend

from ctaod_platform.seals import is_intact
from deployment.faults import KINDS, Stage
from deployment.pods import until
from deployment.submitting import Job, as_the_jobs, mlflow_runs, opened, upload_dataset
from support import run

SWEEP = "python jobs/sweep_skip.py --config /tmp/sweep.yaml --json"
TIMED = ("fps", "warmup_seconds", "peak_memory_mb")
SLOW_SEEDS = range(1, 10)


@pytest.fixture(scope="module")
def stage(site):
    with as_the_jobs(site):
        upload_dataset(site)
        yield (own := Stage(site))
        own.close()


def outcome(store, summary):
    """All that must not depend on what happened on the way."""
    files = {name: store.read(name) for name in store.files_under("trials") if name.endswith(".parquet")}
    tables = {name: store.read_table(name).to_pylist() for name in files}
    metrics = {
        trial["id"]: {name: value for name, value in trial["metrics"].items() if name not in TIMED}
        for trial in summary["trials"]
    }
    (model,) = [name for name in store.files_under("models") if name.endswith("model.safetensors")]
    return {
        "metrics": metrics,
        "tables": tables,
        "model": store.read(model),
        "chosen": summary["recommended"]["varied"],
    }


def progress_of(store):
    return sum(
        len(store.files_under(folder)) for folder in ("shards", "models", "statistics", "trials", "draws")
    )


@pytest.fixture(scope="module")
def undisturbed(stage):
    """The outcome with the manifests' own settings, and its progress at each second."""
    job, store, timeline = Job(stage.head, SWEEP), opened("s3://ctaod/store"), []
    while not job.has_ended():
        timeline.append(progress_of(store))
        time.sleep(1)
    assert_tidy(stage, store, summary := job.result())
    assert (
        len(summary["trials"]) == 9
        and len({each["metrics"]["backward_steps"] for each in summary["trials"]}) > 3
    )
    return outcome(store, summary), timeline


def assert_tidy(stage, store, summary):
    ids = sorted(trial["id"] for trial in summary["trials"])
    files = [name for name in store.files_under("") if not name.endswith(".partial")]
    assert sorted(name.split("/")[1] for name in files if name.endswith("/result.json")) == ids
    assert not [name for name in files if "checkpoint" in name or name.startswith("damaged/")]
    assert all(is_intact(name, store.read_once(name)) for name in files if name != "format.json")

    (parent,), children = mlflow_runs(summary["name"])
    assert {run.info.status for run in (parent, *children)} == {"FINISHED"}
    assert sorted((run.data.tags["ctaod.trial"], run.data.metrics["mAP"]) for run in children) == sorted(
        (trial["id"], trial["metrics"]["mAP"]) for trial in summary["trials"]
    )
    assert "report.html" in [each.path for each in MlflowClient().list_artifacts(parent.info.run_id)]

    (path := stage.disk.parent / "journal").write_bytes(store.read(f"studies/{summary['id']}/optuna.log"))
    study = optuna.load_study(
        study_name=None, storage=optuna.storages.JournalStorage(JournalFileBackend(str(path)))
    )
    searched = sorted(trial["id"] for trial in summary["trials"] if trial["params"]["method"] == "align-skip")
    assert sorted(each for point in study.trials for each in point.user_attrs["trials"]) == searched
    assert_idle(stage)


def assert_idle(stage):
    def working():
        # Ray keeps these for the whole cluster.
        pattern = (
            r"^python jobs/|ctaod_platform|^ray::(?!IDLE|DashboardAgent|RuntimeEnvAgent|_AutoscalingCoord)"
        )
        return [process for pod in (stage.head, *stage.workers) for process in pod.processes(pattern)]

    until(lambda: not working(), 45, lambda: [" ".join(each.cmdline()).strip() for each in working()])


def disturb(stage, command, store, timeline, seed):
    """Each kind of fault once, at a random moment of the undisturbed run's course. Faults may overlap."""
    chance = random.Random(seed)
    moments = sorted(chance.uniform(0.05, 0.85) * len(timeline) for _ in KINDS)
    planned = list(zip(moments, chance.sample(KINDS, len(KINDS)), strict=True))
    job, healing, struck, logs = Job(stage.head, command), {}, [], []
    position, deadline = 0.0, time.monotonic() + 900  # on the timeline
    while not (job.has_ended() and job.status == 0):
        assert time.monotonic() < deadline, job.log()
        if job.has_ended():
            logs.append(job.log())
            stopped = job.status in (-9, 137, 130, 143) or "driver" in struck[-1:]
            assert stopped or re.search("cannot use this store.*(NETWORK_CONNECTION|No space)", logs[-1]), (
                logs[-1]
            )
            job = Job(stage.head, command)
        if "s3" not in healing:  # time passes on the timeline, but not past what this run has done
            done = progress_of(store)
            reached = [second for second, files in enumerate(timeline) if files <= done]
            position = min(max(position + 0.5, timeline.index(timeline[reached[-1]])), reached[-1] + 1)
        for moment, kind in [each for each in planned if each[0] <= position]:
            if heal := stage.strike(kind, chance):
                print(f"seed {seed}: {kind} at {position:.0f} of {len(timeline)} s")
                healing[kind] = time.monotonic() + chance.uniform(2, 20), heal
                planned.remove((moment, kind))
                struck.append(kind)
                break
        for kind in [kind for kind, (when, _) in healing.items() if when < time.monotonic()]:
            healing.pop(kind)[1]()
        time.sleep(0.5)
    for _, heal in healing.values():
        heal()
    return job, struck, "".join(logs) + job.log()


@pytest.fixture(scope="module")
def tally():
    return Counter()


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in SLOW_SEEDS)])
def test_a_sweep_survives_faults(seed, stage, site, undisturbed, tally):
    expected, timeline = undisturbed
    name = f"faults-{seed}"
    location = f"/mnt/shared/{name}" if seed % 2 else f"s3://ctaod/{name}"
    store = opened(location.replace("/mnt", str(stage.disk)))
    job, struck, logs = disturb(stage, f"{SWEEP} --store {location} --set name={name}", store, timeline, seed)
    print(logs)
    for pod in (site.services["mlflow"], *stage.workers):
        pod.ready()
    if "MLflow is not up to date" in job.log():
        Job(stage.head, f"ctaod track --store {location}").output()
    assert len(struck) >= len(KINDS) - 1 and "Traceback" not in job.log()
    summary = job.result()
    assert outcome(store, summary) == expected
    assert_tidy(stage, store, summary)
    tally.update(struck)


@pytest.mark.slow
def test_those_were_fifty_faults_of_every_kind(tally):
    print(tally)
    assert tally.total() >= 50 and tally.keys() == set(KINDS)


def test_no_credential_reaches_mlflow_a_log_or_the_store(stage, site, undisturbed):
    store = opened("s3://ctaod/store")
    kept = b"".join(map(store.read_once, store.files_under(""))).decode(errors="replace")
    database = {**site.workload("mlflow").environment, "PGHOST": "127.0.0.1", "PGUSER": "mlflow"}
    dump = run(["pg_dump"], database).stdout
    logs = [
        path
        for pod in (stage.head, *stage.workers)
        for path in pod.volumes["/tmp"].glob("ray/session_2*/logs/**/*.*")
    ]
    text = kept + dump + site.logs() + "".join(path.read_text(errors="replace") for path in logs)
    assert "peak_memory_mb" in dump and any(path.name.startswith("job-driver") for path in logs)
    assert [key for key, secret in site.secrets.items() if secret in text] == []


def test_a_node_that_lacks_the_store_is_named(stage):
    said = Job(stage.head, f"{SWEEP} --store /tmp/own").output(2)
    assert "cannot work for this job: it does not share the store /tmp/own" in said


@pytest.mark.slow
@pytest.mark.parametrize(("number", "phase"), [(signal.SIGINT, "models"), (signal.SIGTERM, "trials")])
def test_a_signal_stops_a_job_cleanly(number, phase, stage):
    store = opened(location := f"s3://ctaod/{number.name}")
    job = Job(stage.head, f"{SWEEP} --store {location} --set name={number.name}")
    until(lambda: store.files_under(phase), 300, job.log)
    assert stage.driver(None, number)
    assert "Stopped. Finished work is in the store" in job.output(128 + number)
    assert_idle(stage)
    (parent,), children = mlflow_runs(number.name)
    assert parent.info.status == "KILLED" and all(run.info.status == "FINISHED" for run in children)
    assert store.names_in("jobs") == []


@pytest.mark.slow
def test_two_jobs_share_a_store_and_its_work(stage, undisturbed):
    jobs = [Job(stage.head, f"{SWEEP} --store s3://ctaod/both --set name=both") for _ in range(2)]
    store, (first, second) = opened("s3://ctaod/both"), [job.result() for job in jobs]
    assert outcome(store, first) == outcome(store, second) == undisturbed[0]
    # Nothing ran twice: no two measurements of a speed are the same.
    assert [each["metrics"] for each in first["trials"]] == [each["metrics"] for each in second["trials"]]
    assert sum("Training faster-rcnn" in job.log() for job in jobs) == 1
    assert_tidy(stage, store, first)
