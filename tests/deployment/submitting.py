"""A tiny sweep on data in S3, and a client of the deployed services."""

import functools
import json
import os
from unittest import mock

import pyarrow.fs
from mlflow import MlflowClient
from ray.job_submission import JobSubmissionClient

from ctaod_platform.store import Store
from deployment.pods import until
from support import CLASSES, TINY_MODEL, TINY_TRAINING, scenes, write_coco

SWEEP = {
    "name": "sweep",
    "detector": {
        "classes": CLASSES,
        "datasets": [{"path": "coco"}],
        "model": TINY_MODEL,
        "training": {**TINY_TRAINING, "steps": 120},
    },
    "streams": [{"name": "s", "dataset": "coco", "domains": ["gaussian_noise", "contrast", "clean"]}],
    "method": {"ema_rate": 0.2},
    "search": {"tau1": [0.5, 30, "inf"], "tau2": [1.2, "inf"]},
    "evenly_skip": [3],
    "validation": "oracle",
    "resources": {"training_workers": 2, "checkpoint_steps": 20, "checkpoint_seconds": 0.5},
}


def as_the_jobs(site):
    """The head's variables, in this process."""
    own = site.ray_node("head").environment
    names = [name for name in own if name.startswith(("AWS_", "MLFLOW_TRACKING", "RAY_AUTH"))]
    here = {"AWS_ENDPOINT_URL": "http://127.0.0.1:8333", "MLFLOW_TRACKING_URI": "http://127.0.0.1:5000"}
    return mock.patch.dict(os.environ, {name: own[name] for name in names} | here)


@functools.cache
def upload_dataset(site):
    for split, images in (("train", scenes(48, split="train")), ("val", scenes(60))):
        write_coco(site.folder / "coco", images, split)
    pyarrow.fs.copy_files(str(site.folder / "coco"), "s3://datasets/coco", use_threads=False)


class Job:
    """Submitted to the head, where `/tmp/sweep.yaml` holds `SWEEP`."""

    def __init__(self, head, entrypoint):
        (head.volumes["/tmp"] / "sweep.yaml").write_text(json.dumps(SWEEP))
        self._client = JobSubmissionClient("http://127.0.0.1:8265")
        self._id = self._client.submit_job(entrypoint=entrypoint)

    def has_ended(self):
        return self._client.get_job_status(self._id).is_terminal()

    @property
    def status(self):
        return self._client.get_job_info(self._id).driver_exit_code

    def log(self):
        return self._client.get_job_logs(self._id)

    def output(self, status=0):
        until(self.has_ended, 400, self.log)
        assert self.status == status, self.log()
        return self.log()

    def result(self, status=0):
        return json.loads(self.output(status).splitlines()[-1])


def mlflow_runs(experiment):
    """The parents and the children."""
    client = MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
    runs = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    children = [run for run in runs if "ctaod.trial" in run.data.tags]
    return [run for run in runs if run not in children], children


def opened(location):
    return Store(str(location), read_only=True)
