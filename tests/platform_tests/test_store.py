"""Sealed files, outages, claims between jobs, and the `cache` command."""

import errno
import json
import os
import random
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from mlflow import MlflowClient

from ctaod_core.detectors.loading import load_detector
from ctaod_core.errors import InputError
from ctaod_platform import claims, filesystems
from ctaod_platform.claims import Claims
from ctaod_platform.cli import main
from ctaod_platform.console import without_credentials
from ctaod_platform.failures import MOST_DEATHS, Deaths, Lost, Unavailable
from ctaod_platform.seals import is_intact
from ctaod_platform.stages.checkpoints import Checkpoint
from ctaod_platform.store import FORMAT_VERSION, Store
from support import ROOT, planned, run_without_ray


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    store = Store(str(folder := tmp_path_factory.mktemp("sealed")))
    store.write_json("a.json", {"mAP": 0.25, "name": "ctaod-crc32:12345678"})
    store.write_table("a.parquet", pa.table({"text": ["ctaod-crc32:12345678"] * 9}), compress=False)
    store.write("a.safetensors", safetensors.torch.save({"weight": torch.arange(9.0)}, {"own": "entry"}))
    return folder


def test_other_tools_read_sealed_files(written):
    assert json.loads((written / "a.json").read_text())["mAP"] == 0.25
    assert pyarrow.parquet.read_table(written / "a.parquet").num_rows == 9
    with safetensors.safe_open(written / "a.safetensors", "pt") as file:
        assert file.get_tensor("weight").sum() == 36 and file.metadata()["own"] == "entry"


@given(st.sampled_from(["a.json", "a.parquet", "a.safetensors"]), st.integers(0, 10**6), st.integers(0, 7))
def test_any_flipped_bit_or_cut_breaks_the_seal(written, name, place, bit):
    data = (written / name).read_bytes()
    flipped = bytearray(data)
    flipped[place % len(data)] ^= 1 << bit
    assert is_intact(name, data)
    assert not is_intact(name, bytes(flipped)) and not is_intact(name, data[: place % len(data)])


def damage(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_verify_finds_damage_and_the_job_builds_just_that_again(workspace, tmp_path, capfd, command):
    def sweep():
        values = json.loads((workspace / "sweep.yaml").read_text())
        return run_without_ray(planned("sweep_skip", values, tmp_path, "search={tau1: 2}", "evenly_skip=[]"))[
            0
        ]

    before = sweep()["trials"]
    assert command("cache", "verify", "--store", tmp_path)["damaged"] == []
    victims = [
        next(tmp_path.glob(f"{kind}/*")) for kind in ("shards", "statistics", "indexes", "annotations")
    ]
    victims += [tmp_path / "trials" / before[0]["id"] / "result.json"]
    victims += [tmp_path / "trials" / before[1]["id"] / "predictions-1.parquet"]
    for path in victims:
        damage(path)
    assert main(["cache", "verify", "--store", str(tmp_path), "--json"]) == 1
    assert {tmp_path / name for name in json.loads(capfd.readouterr().out)["damaged"]} == set(victims)
    after = sweep()["trials"]
    assert [trial["cached"] for trial in after] == [False, False, True]
    assert [each["metrics"]["mAP"] for each in after] == [each["metrics"]["mAP"] for each in before]
    assert (
        all(path.exists() for path in victims) and len(list(tmp_path.glob("damaged/*"))) == len(victims) + 1
    )


def test_adapt_builds_a_damaged_stage_again_by_itself(workspace, tmp_path, command):
    data = ["--source", workspace / "coco", "--target", workspace / "coco", "--domains", "contrast"]
    adapt = ["adapt", "--detector", workspace / "model.safetensors", *data, "--store", tmp_path]
    expected = command(*adapt)["mAP"]
    damage(next(tmp_path.glob("statistics/*")))
    assert command(*adapt)["mAP"] == expected and len(list(tmp_path.glob("damaged/*"))) == 1


def test_a_damaged_model_stays_where_it_is(tmp_path):
    store, name = Store(str(tmp_path)), "models/abc/model.safetensors"
    store.write(name, safetensors.torch.save({"weight": torch.ones(99)}))
    damage(tmp_path / name)
    with pytest.raises(InputError, match=r"model\.safetensors is damaged; restore"):
        store.read(name)
    assert store.exists(name)
    with pytest.raises(Lost, match="missing"):
        store.read("shards/absent.parquet")


def test_pruning_spares_results_and_recent_files(swept, copy_of, command, refusal):
    store = copy_of(swept[0])
    (leftover := store / "trials" / ".1234.partial").write_bytes(b"cut short")
    recent = next(store.glob("shards/*"))
    for path in {*store.rglob("*.*")} - {recent}:
        os.utime(path, (time.time() - 8 * 86400,) * 2)
    before = {row["kind"]: row for row in command("cache", "list", "--store", store)}
    assert before["shards"]["bytes"] == sum(path.stat().st_size for path in store.glob("shards/*"))
    foretold = command("cache", "prune", "--dry-run", "--store", store)
    assert leftover.exists() and command("cache", "prune", "--store", store) == foretold
    after = {row["kind"]: row for row in command("cache", "list", "--store", store)}
    assert after.pop("shards")["files"] == 1 and recent.exists() and not leftover.exists()
    assert after == {kind: row for kind, row in before.items() if not row["prunable"]}
    assert command("report", "--store", store)["studies"][0]["recommended"]
    assert "never pruned" in refusal("cache", "prune", "trials", "--store", store)
    assert "did you mean 'shards'" in refusal("cache", "list", "shard", "--store", store)


def test_a_pruned_store_still_reports_and_exports(workspace, tmp_path, command):
    def study(*more):
        values = json.loads((workspace / "sweep.yaml").read_text())
        return planned("sweep_skip", values, tmp_path, "search={tau1: 2}", "evenly_skip=[]", *more)

    run_without_ray(study())
    command("cache", "prune", "--older-than", 0, "--store", tmp_path)
    assert not list(tmp_path.glob("shards/*"))
    assert command("export", "--store", tmp_path, "--output", tmp_path / "bundle")["model"]
    summary, _ = run_without_ray(study("name=again", "resources.gpus_per_trial=1"))
    assert all(trial["cached"] for trial in summary["trials"])


def test_an_outage_is_waited_out_but_not_for_ever(monkeypatch):
    faults = [OSError(errno.ENOSPC, "No space left on device"), OSError("AWS Error NETWORK_CONNECTION")]

    def action():
        if faults:
            raise faults.pop()
        return "done"

    assert filesystems.patiently("store", action) == "done"
    for final in (PermissionError(errno.EACCES, "Permission denied"), OSError("AWS Error ACCESS_DENIED")):
        faults.append(final)
        with pytest.raises(InputError, match=r"(?i)store: .*denied"):
            filesystems.patiently("store", action)
    monkeypatch.setattr(filesystems, "PATIENCE_SECONDS", 0.1)
    faults += [OSError(errno.ENOSPC, "No space left on device")] * 9
    with pytest.raises(Unavailable, match="No space"):
        filesystems.patiently("store", action)


def test_work_that_gets_further_is_never_given_up():
    deaths = Deaths()
    assert not any(deaths.is_final("preempted", reached) for reached in range(1, 50))
    assert [deaths.is_final("too large", 7) for _ in range(MOST_DEATHS)][-2:] == [False, True]


def test_no_two_jobs_hold_one_claim_and_a_dead_jobs_lapse(tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "BEAT_SECONDS", 0.2)
    store, done = Store(str(tmp_path)), []
    store.write_json("jobs/dead.json", {"writes": 3, "keys": ["0", "1"]})

    def job(seed):
        left = [*map(str, range(12))]
        with Claims(store) as own:
            while left := [key for key in left if key not in done]:
                if own.take([key := random.Random(seed := seed + 3).choice(left)]) and key not in done:
                    time.sleep(2 if key == "5" else 0.01)  # longer than a dead job's claims last
                    done.append(key)
                own.release([key])
                time.sleep(0.01)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(job, range(3)))
    assert sorted(map(int, done)) == list(range(12)) and store.names_in("jobs") == []


@pytest.mark.parametrize("secret", ["AKIA:s3cret", "AKIA:s3/cr+et", "s3cret"])
def test_credentials_in_an_address_are_refused_and_never_shown(secret, workspace, refusal):
    job = ["run", "sweep_skip", "--config", workspace / "sweep.yaml", "--dry-run"]
    for option in ("--store=", "--set=data_root=", "--set=detector=", "--set=source="):
        said = refusal(*job, f"{option}s3://{secret}@bucket/key")
        assert "s3://bucket/key: leave the credentials out" in said and secret[-4:] not in said
    assert without_credentials("see s3://bucket/frames@2x, 10:30") == "see s3://bucket/frames@2x, 10:30"


def test_a_newer_store_is_refused_and_left_alone(tmp_path, refusal):
    (tmp_path / "format.json").write_text(json.dumps({"version": FORMAT_VERSION + 1}))
    for command in (["run", "sweep_skip"], ["report"], ["track"], ["cache", "prune"], ["cache", "verify"]):
        assert "a newer ctaod wrote it" in refusal(*command, "--store", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["format.json"]


@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
def test_a_store_of_each_released_format_opens_whole(version, tmp_path, command):
    """Never make these archives anew. Each has a finished sweep, a study on splits, and a stopped sweep."""
    with tarfile.open(ROOT / f"tests/fixtures/store-{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    expected, store = json.loads((tmp_path / "expected.json").read_text()), tmp_path / "store"
    assert command("cache", "verify", "--store", store) == {"files": expected["files"], "damaged": []}
    studies = command("report", "--all", "--store", store)["studies"]
    assert {each["name"]: each["running"] for each in studies} == expected["running"]
    command("track", "--store", store)
    client = MlflowClient(f"sqlite:///{store}/mlflow.db")
    runs = client.search_runs([each.experiment_id for each in client.search_experiments()], "tags.role != ''")
    assert {run.data.tags["ctaod.trial"]: run.data.metrics["mAP"] for run in runs} == expected["mAP"]
    assert {load_detector(path).classes for path in store.glob("models/*/model.*")} == {("car", "person")}
    (checkpoint,) = store.glob("trials/*/checkpoint.safetensors")
    assert Checkpoint.from_bytes(checkpoint.read_bytes()).current.images == expected["checkpoint_images"]
