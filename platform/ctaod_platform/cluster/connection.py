"""The cluster that a job runs on: the one in RAY_ADDRESS, or else Ray embedded in this process."""

import contextlib
import json
import logging
import os
import tempfile
import uuid
from dataclasses import dataclass
from typing import Any, Self

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ctaod_core.errors import InputError
from ctaod_core.runtime import DeviceName
from ctaod_platform.cluster.local import LOOPBACK, local_ray, usable_cpus, usable_gpus
from ctaod_platform.cluster.probe import view_from_node
from ctaod_platform.code_version import code_version, package_folders
from ctaod_platform.console import note
from ctaod_platform.specs import Resources
from ctaod_platform.store import Store

_CPUS_BESIDE_A_GPU = 4  # for decoding
_MAX_CPU_TRAINING_WORKERS = 4
_MAX_TRAINING_THREADS = 8


@dataclass(frozen=True)
class Node:
    cpus: int
    gpus: int


class Cluster(contextlib.AbstractContextManager["Cluster"]):
    """Checks the resources at once. Embedded Ray starts only when there is work for it."""

    def __init__(self, resources: Resources, store: Store) -> None:
        self.resources, self._store = resources, store
        self._address = os.environ.get("RAY_ADDRESS")
        if self._address and self._address.startswith(("http://", "https://")):
            raise InputError(
                f"RAY_ADDRESS={self._address} is a dashboard, which takes jobs from `ray job submit`; "
                "use that, or unset it to run on this machine"
            )
        self._stack = contextlib.ExitStack()
        self._started = False

    def __enter__(self) -> Self:
        with self._stack as stack:
            if self._address:
                self._connect()
                available = [node["Resources"] for node in ray.nodes() if node["Alive"]]
                nodes = [Node(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in available]
            else:
                nodes = [Node(usable_cpus(), usable_gpus())]
            has_gpu = any(node.gpus for node in nodes)
            if self.resources.device == "cuda" and not has_gpu:
                place = "the cluster" if self._address else "this machine"
                raise InputError(f"resources.device is cuda, but {place} has no GPU; set it to cpu or auto")
            self.device: DeviceName = "cuda" if has_gpu and self.resources.device != "cpu" else "cpu"
            self._nodes = [node for node in nodes if node.gpus or self.device == "cpu"]
            self.trial_resources()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    @property
    def on_loopback(self) -> bool:
        return all(node["NodeManagerAddress"] == LOOPBACK for node in ray.nodes())

    def trial_resources(self) -> tuple[int, float]:
        """CPUs and GPUs for one trial."""
        gpus = self.resources.gpus_per_trial if self.device == "cuda" else 0
        default = (
            min(_CPUS_BESIDE_A_GPU, *(node.cpus * gpus // node.gpus for node in self._nodes)) if gpus else 1
        )
        cpus = self.resources.cpus_per_trial or max(int(default), 1)
        if not self._slots(cpus, gpus):
            largest = max(node.cpus for node in self._nodes)
            raise InputError(
                f"a trial needs {cpus} CPUs (resources.cpus_per_trial), but no node has over {largest}"
            )
        return cpus, gpus

    def concurrent_trials(self) -> int:
        return self._slots(*self.trial_resources())

    def training_resources(self, batch_size: int, models: int = 1) -> tuple[int, int]:
        """Workers, and CPUs for each, for one of so many models that share the cluster."""
        gpus = int(self.device == "cuda")
        fit = self._slots(1, gpus)
        share = max(fit // models, 1)
        most = share if gpus else min(share, _MAX_CPU_TRAINING_WORKERS)
        workers = self.resources.training_workers or max(n for n in range(1, most + 1) if batch_size % n == 0)
        if workers > fit:
            raise InputError(
                f"resources.training_workers is {workers}, but the {'GPUs' if gpus else 'CPUs'} fit {fit}"
            )
        if batch_size % workers:
            raise InputError(
                f"resources.training_workers is {workers}, which does not divide the batch of {batch_size}"
            )
        busy = workers * min(self.concurrent_trainings(workers), models)
        return workers, max(n for n in range(1, _MAX_TRAINING_THREADS + 1) if self._slots(n, gpus) >= busy)

    def concurrent_trainings(self, workers: int) -> int:
        return self._slots(1, int(self.device == "cuda")) // workers

    def start(self) -> None:
        """Make Ray ready for work."""
        if self._started:
            return
        if not self._address:
            note("Starting Ray on this machine")
            self._connect()
        else:
            self._check_nodes()
        self._started = True

    def _slots(self, cpus: int, gpus: float) -> int:
        return sum(
            min(node.cpus // cpus, node.gpus * int(1 / gpus) if gpus else node.cpus) for node in self._nodes
        )

    def _connect(self) -> None:
        # Workers import the driver's own source, uploaded now, whatever is installed on their nodes.
        job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env") or {}
        os.environ["RAY_OVERRIDE_JOB_RUNTIME_ENV"] = "1"
        runtime_env = {
            "py_modules": [*map(str, package_folders()), *job.get("py_modules", [])],
            # Ray runs user code in a thread, where glibc would map and unmap every large tensor.
            "env_vars": {"MALLOC_ARENA_MAX": "1", **job.get("env_vars", {})},
        }
        options: dict[str, Any] = {
            "runtime_env": runtime_env,
            "logging_level": logging.ERROR,
            "log_to_driver": False,
        }
        # Ray puts the working folder first on the workers' path, where a checkout would hide the upload.
        with contextlib.chdir(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="ctaod-"))):
            if not self._address:
                self._stack.enter_context(local_ray(**options))
                return
            try:
                ray.init(address=self._address, **options)
            except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
                raise InputError(f"RAY_ADDRESS={self._address}: cannot join this cluster: {error}") from error
        self._stack.callback(ray.shutdown)

    def _check_nodes(self) -> None:
        folder = f"scratch/{uuid.uuid4().hex}"
        self._store.write(f"{folder}/marker", b"")
        try:
            nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
            views = [
                ray.remote(view_from_node)
                .options(
                    num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                )
                .remote(self._store, f"{folder}/marker")
                for node in nodes
            ]
            for node, (shares_store, version) in zip(nodes, ray.get(views), strict=True):
                name = node["NodeManagerHostname"]
                if not shares_store:
                    raise InputError(
                        f"{self._store.uri()}: node {name} does not share this store; use a shared volume or s3://"
                    )
                if version != code_version():
                    raise InputError(
                        f"node {name} imports other ctaod code than the driver; check its PYTHONPATH"
                    )
        finally:
            self._store.delete_folder(folder)
