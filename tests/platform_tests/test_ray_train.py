import io
import json
import os
import subprocess
import sys
import time

import psutil
import pytest
import safetensors.torch
import torch

from ctaod_core.training.batches import TrainingBatches
from ctaod_core.training.loop import Trainer
from ctaod_core.training.settings import TrainingSettings
from ctaod_platform.seals import sealed
from ctaod_platform.stages.checkpoints import as_tensor
from support import CLASSES, FP32, ROOT, TINY_MODEL, quiet_environment, run_job, scenes, tiny_detector

pytestmark = pytest.mark.skipif(os.cpu_count() < 2, reason="needs two CPUs")
TRAINING = {
    "batch_size": 4,
    "lr": 0.01,
    "warmup_steps": 2,
    "pretrained": False,
    "precision": "fp32",
    "short_sides": [96, 160],
}


# Each of them has state, randomness or a view of the whole batch.
OBJECTIVES = "corruption+jigen+norm-perturbation+rapt+rsc+stablenet+weight-averaging"


def config(folder, steps, **resources):
    datasets = [{"scenes": {"images": 30, "split": "train"}}]
    values = {
        "detector": {
            "classes": CLASSES,
            "datasets": datasets,
            "model": TINY_MODEL,
            "objectives": OBJECTIVES,
            "training": {**TRAINING, "steps": steps},
        },
        "streams": [{"name": "test", "dataset": {"scenes": {"images": 8}}, "domains": "clean"}],
        "resources": {"device": "cpu", **resources},
    }
    (folder / "train.yaml").write_text(json.dumps(values))
    return ["--config", folder / "train.yaml", "--store", folder / "store"]


@pytest.mark.slow
def test_two_workers_match_one_with_the_same_global_batch(tmp_path):
    result = run_job(
        "train_source", *config(tmp_path, 6, training_workers=2, checkpoint_steps=4), home=tmp_path / "home"
    )
    assert result["synthetic"] and [trial["status"] for trial in result["trials"]] == ["finished"]

    settings, alone = TrainingSettings(**TRAINING, steps=6), tiny_detector()
    list(
        Trainer(
            alone,
            TrainingBatches([scenes(30, split="train")], [1], settings, 128),
            settings,
            FP32,
            OBJECTIVES,
        ).steps()
    )
    two, one, start = (
        torch.cat([state[name].flatten() for name, _ in alone.named_parameters()])
        for state in (
            safetensors.torch.load_file(result["model"]),
            alone.state_dict(),
            tiny_detector().state_dict(),
        )
    )
    assert (two - one).norm() < 1e-3 * (one - start).norm()


@pytest.mark.slow
def test_a_killed_job_continues_from_its_checkpoint(tmp_path):
    arguments = config(tmp_path, 150, training_workers=2, checkpoint_steps=20)
    command = [sys.executable, ROOT / "jobs/train_source.py", *arguments]
    with subprocess.Popen(command, env=quiet_environment(tmp_path / "home")) as job:
        while not (saved := list(tmp_path.glob("store/models/*/checkpoint.safetensors"))):
            assert job.poll() is None
            time.sleep(0.05)
        for process in [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]:
            process.kill()
    # Mark the saved curve: only a run that resumed can end with the mark.
    state = torch.load(io.BytesIO(safetensors.torch.load_file(saved[0])["state"].numpy()), weights_only=True)
    state["curve"][0]["class"] = -1.0
    torch.save(state, file := io.BytesIO())
    saved[0].write_bytes(sealed(saved[0].name, safetensors.torch.save({"state": as_tensor(file.getvalue())})))

    run_job("train_source", *arguments, home=tmp_path / "home")
    curve = json.loads(next(tmp_path.glob("store/models/*/training.json")).read_text())["curve"]
    assert curve[0]["class"] == -1
    assert [point["step"] for point in curve] == list(range(1, 151))

    (tmp_path / "undisturbed").mkdir()
    whole = run_job(
        "train_source", *config(tmp_path / "undisturbed", 150, training_workers=2), home=tmp_path / "home"
    )
    resumed = next(tmp_path.glob("store/models/*/model.safetensors"))
    torch.testing.assert_close(*map(safetensors.torch.load_file, (resumed, whole["model"])), rtol=0, atol=0)
