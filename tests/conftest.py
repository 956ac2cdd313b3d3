import json
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# Before Ray or MLflow is imported here or in a child process.
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "1",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "GLOO_SOCKET_IFNAME": "lo",
    "AWS_EC2_METADATA_DISABLED": "true",
}
os.environ.update(QUIET)
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # the other cores run other tests
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))  # outlives throwaway homes
for variable in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "CTAOD_DATA"):
    os.environ.pop(variable, None)

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


STARTS_RAY = {
    f"test_{name}" for name in ("installed", "job_submission", "ray_train", "silence", "sweep", "sweep_all")
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share a worker. So do all that start Ray: a submitted job joins any Ray it finds."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("ray" if item.path.stem in STARTS_RAY else item.path.stem))


@pytest.fixture(scope="session", autouse=True)
def _never_the_users_store(tmp_path_factory):
    os.environ["CTAOD_STORE"] = str(tmp_path_factory.mktemp("default-store"))


@pytest.fixture(scope="session", autouse=True)
def _never_the_users_ray_folder():
    """`ray start` leaves its address in Ray's folder, and later commands try it even if that head is gone."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # short: it holds sockets
        os.environ["RAY_TMPDIR"] = folder
        yield


@pytest.fixture(scope="session")
def quiet_variables():
    return set(QUIET)


@pytest.fixture(scope="session")
def samples():
    """Real images and annotation files, which cannot be distributed with the project."""
    if not os.environ.get("CTAOD_SAMPLES"):
        pytest.skip("CTAOD_SAMPLES is not set")
    return Path(os.environ["CTAOD_SAMPLES"]).resolve()


@pytest.fixture(scope="session")
def source():
    from support import scenes

    return scenes(400, split="train")


@pytest.fixture(scope="session")
def trained(source):
    """A tiny Faster R-CNN that has learnt the synthetic scenes. Tests must not change it."""
    from ctaod_core.runtime import Runtime
    from ctaod_core.training.batches import TrainingBatches
    from ctaod_core.training.loop import Trainer
    from ctaod_core.training.settings import TrainingSettings
    from support import TINY_TRAINING, tiny_detector

    detector, training = tiny_detector(), TrainingSettings(**TINY_TRAINING, steps=500)
    list(
        Trainer(
            detector, TrainingBatches([source], [1], training, 128), training, Runtime.select("cpu")
        ).steps()
    )
    return detector


@pytest.fixture(scope="session")
def statistics(trained, source):
    from ctaod_core.adaptation.statistics import SourceSettings, collect_statistics
    from support import FP32

    return collect_statistics(trained, source, SourceSettings(), FP32)


@pytest.fixture(scope="session")
def workspace(tmp_path_factory, trained, source):
    """A folder with `coco/` (train and val), `model.safetensors`, and `sweep.yaml` that uses them."""
    from ctaod_core.detectors.checkpoints import detector_bytes
    from support import scenes, write_coco

    folder = tmp_path_factory.mktemp("workspace")
    write_coco(folder / "coco", source.take(range(60)), "train")
    write_coco(folder / "coco", scenes(24), "val")
    (folder / "model.safetensors").write_bytes(detector_bytes(trained))
    config = {
        "data_root": str(folder),
        "detector": str(folder / "model.safetensors"),
        "source": "coco",
        "streams": [{"name": "noisy", "dataset": "coco", "domains": ["gaussian_noise", "clean"]}],
        "search": {"tau1": [1.1, "inf"], "tau2": ["inf"]},
        "evenly_skip": [3],
        "validation": "oracle",
        "resources": {"device": "cpu"},
    }
    (folder / "sweep.yaml").write_text(json.dumps(config))
    return folder
