"""Starting Ray on this machine, on loopback and without a word to the outside."""

import logging
import os
import secrets
import signal
import site
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import ray
import torch
from ray._private import services, utils

from ctaod_core.errors import InputError
from ctaod_platform.console import note
from ctaod_platform.stopping import unwind_on_signals

LOOPBACK = "127.0.0.1"


def usable_cpus() -> int:
    """Ray counts a container's limit, but not the affinity that `taskset` or Slurm sets."""
    limit = int(utils.get_num_cpus(override_docker_cpu_warning=True))
    return max(min(limit, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else limit, 1)


def usable_gpus() -> int:
    """Ray counts GPUs that PyTorch cannot use, such as those behind too old a driver."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


@contextmanager
def _no_cloud_probe(*, dashboard: bool) -> Iterator[None]:
    """Ray's dashboard process asks three clouds' metadata services where it is, even with usage
    statistics off, unless its home folder holds a cluster config.

    Without a dashboard that process has no other job, so it is not started. With one, it alone gets a
    throwaway home: the driver and the workers keep the user's, with its cached weights and credentials.
    """
    start = services.start_api_server
    with tempfile.TemporaryDirectory(prefix="ctaod-home-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")

        def start_quietly(*args: Any, **kwargs: Any) -> Any:
            if not dashboard:
                return "", None
            token = os.environ.get("RAY_AUTH_TOKEN_PATH", str(Path.home() / ".ray" / "auth_token"))
            changes = {"HOME": home, "PYTHONUSERBASE": site.getuserbase(), "RAY_AUTH_TOKEN_PATH": token}
            with mock.patch.dict(os.environ, changes):
                return start(*args, **kwargs)

        with mock.patch.object(services, "start_api_server", start_quietly):
            yield


@contextmanager
def local_ray(*, dashboard_port: int | None = None, **options: Any) -> Iterator[None]:
    loopback_interface = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, loopback_interface)
    if dashboard_port is None and "RAY_AUTH_TOKEN_PATH" not in os.environ:
        # Nobody else connects, so the token needs no file in the user's home.
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    with _no_cloud_probe(dashboard=dashboard_port is not None):
        ray.init(
            address="local",
            num_cpus=usable_cpus(),
            num_gpus=usable_gpus(),
            include_dashboard=dashboard_port is not None,
            dashboard_host=LOOPBACK,
            dashboard_port=dashboard_port,
            **options,
        )
        try:
            yield
        finally:
            ray.shutdown()


def serve_head(port: int) -> None:
    """A head for `ray job submit`, until it is interrupted. Jobs start in the present folder."""
    with socket.socket() as probe:
        if probe.connect_ex((LOOPBACK, port)) == 0:
            raise InputError(f"port {port} is in use, perhaps by another head; choose one with --port")
    with (
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder,
        local_ray(dashboard_port=port, logging_level=logging.WARNING, log_to_driver=False, _temp_dir=folder),
    ):
        # Without this file, Ray gives a submitted job any cluster that it finds on the machine.
        utils.write_ray_address(ray.get_runtime_context().gcs_address, folder)
        unwind_on_signals()
        note(f"The head is ready at http://{LOOPBACK}:{port}; Ctrl-C stops it. In another terminal:")
        note(f"  ray job submit --address http://{LOOPBACK}:{port} -- python jobs/sweep_skip.py")
        while True:
            signal.pause()
