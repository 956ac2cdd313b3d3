"""The cluster that a job runs on: the one in RAY_ADDRESS, or else Ray embedded in this process."""

import contextlib
import json
import logging
import os
import tempfile
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import ray

from ctaod_core.errors import InputError
from ctaod_platform.claims import Claims
from ctaod_platform.cluster.capacity import Capacity, Nodes, autoscaled_nodes, live_nodes
from ctaod_platform.cluster.local import LOOPBACK, local_ray, usable_cpus, usable_gpus
from ctaod_platform.cluster.probe import require_sight
from ctaod_platform.cluster.watch import Watch
from ctaod_platform.code_version import code_version, package_folders
from ctaod_platform.console import note
from ctaod_platform.specs import Resources
from ctaod_platform.stopping import unwind_on_signals
from ctaod_platform.store import Store


class Cluster(contextlib.AbstractContextManager["Cluster"]):
    """Checks the resources at once. Embedded Ray starts only when there is work for it."""

    def __init__(self, resources: Resources, store: Store) -> None:
        self.resources, self._store = resources, store
        self.address = os.environ.get("RAY_ADDRESS")
        if self.address and self.address.startswith(("http://", "https://")):
            raise InputError(
                f"RAY_ADDRESS={self.address} is a dashboard, which takes jobs from `ray job submit`; "
                "use that, or unset it to run on this machine"
            )
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with self._stack as stack:
            if self.address:
                self._connect()
                self.nodes = (autoscaled := autoscaled_nodes()) or live_nodes()
            else:
                autoscaled, self.nodes = [], [Nodes(usable_cpus(), usable_gpus())]
            self.capacity = Capacity(
                self.resources, self.nodes, "the cluster" if self.address else "this machine"
            )
            self.device = self.capacity.device
            self.watch = Watch(self.resources.wait_seconds, autoscales=bool(autoscaled))
            self.claims = stack.enter_context(Claims(self._store))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    @property
    def is_one_private_node(self) -> bool:
        return [node["NodeManagerAddress"] for node in ray.nodes()] == [LOOPBACK] and len(self.nodes) == 1

    def start(self, paths: Sequence[str] = ()) -> None:
        """Make Ray ready for work that reads these files."""
        if self.address:
            self.watch.probe_with(
                partial(require_sight, self._store, self.claims.file, code_version(), paths)
            )
        elif not ray.is_initialized():
            note("Starting Ray on this machine")
            self._connect()

    def await_a_worker(self) -> None:
        """Until a node that could run a trial is up. The autoscaler adds one only for work that waits."""
        need = self.capacity.trial
        if not need.slots_on(live_nodes()):
            task = ray.remote(num_cpus=need.cpus, num_gpus=need.gpus)(lambda: None).remote()
            while not need.slots_on(live_nodes()):
                self.watch.look("a trial", need)
                ray.wait([task], timeout=1)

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
            if self.address:
                try:
                    ray.init(address=self.address, **options)
                except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
                    raise InputError(
                        f"RAY_ADDRESS={self.address}: cannot join this cluster: {error}"
                    ) from error
                self._stack.callback(ray.shutdown)
            else:
                self._stack.enter_context(local_ray(**options))
        unwind_on_signals()
