"""What `ctaod doctor` tries on each node. Each check returns what it found, or raises what is wrong."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import ray

from ctaod_core.errors import InputError
from ctaod_platform import filesystems, mirror
from ctaod_platform.cluster.probe import require_code, require_store
from ctaod_platform.cluster.watch import on_node, working_nodes
from ctaod_platform.failures import cause_of
from ctaod_platform.store import Store
from ctaod_platform.tracking import briefly

_LEAST_FREE_BYTES = 2**30
_HTTP_SECONDS, _SECONDS_FOR_A_NODE = 10, 180


class Finding(NamedTuple):
    place: str
    check: str
    ok: bool
    detail: str


def findings(place: str, checks: Mapping[str, Callable[[], str]]) -> list[Finding]:
    patience, filesystems.PATIENCE_SECONDS = filesystems.PATIENCE_SECONDS, 0
    found = []
    for name, check in checks.items():
        try:
            found.append(Finding(place, name, True, check()))
        except Exception as error:
            found.append(Finding(place, name, False, briefly(RuntimeError(cause_of(error)))))
    filesystems.PATIENCE_SECONDS = patience
    return found


def from_each_node(checks: Mapping[str, Callable[[], str]]) -> list[Finding]:
    """These checks, and that of the node's GPUs."""
    counts = {node["NodeID"]: int(node["Resources"].get("GPU", 0)) for node in ray.nodes()}
    # It reserves no GPU, so that a busy node answers too, and must see them all the same.
    every_gpu = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
    examine: Any = ray.remote(max_calls=1, runtime_env=every_gpu)(findings)
    tasks = {
        examine.options(**on_node(node)).remote(name, {"GPUs": partial(gpus, counts[node]), **checks}): name
        for node, name in working_nodes().items()
    }
    ray.wait(list(tasks), num_returns=len(tasks), timeout=_SECONDS_FOR_A_NODE)
    found = []
    for task, name in tasks.items():
        try:
            found += ray.get(task, timeout=1)
        except ray.exceptions.RayError as error:
            found.append(Finding(name, "node", False, f"no answer: {str(error).strip().splitlines()[-1]}"))
    return found


def shared_store(store: Store, marker: str) -> str:
    require_store(store, marker)
    store.write(name := f"jobs/.{uuid.uuid4().hex}", b"")
    store.delete(name)
    return f"{store.uri()} is shared and writable"


def libraries(version: str) -> str:
    import cv2
    import torch

    require_code(version)
    return f"PyTorch {torch.__version__}, OpenCV {cv2.__version__}"


def gpus(expected: int) -> str:
    if not expected:
        return "none"
    import torch

    from ctaod_core.detectors.nms import kernel_agrees

    if (found := torch.cuda.device_count() * torch.cuda.is_available()) < expected:
        raise InputError(
            f"Ray counts {expected}, but PyTorch can use {found}; it needs CUDA {torch.version.cuda}"
        )
    if not kernel_agrees(torch.device("cuda", 0)):
        raise InputError("Triton cannot build its kernels; it needs a C compiler and a writable cache folder")
    return f"{found} {torch.cuda.get_device_name(0)}, {torch.cuda.mem_get_info(0)[0] / 2**30:.0f} GiB free"


def disk() -> str:
    (cache := filesystems.cache_directory()).mkdir(parents=True, exist_ok=True)
    free = {str(folder): shutil.disk_usage(folder).free for folder in (cache, tempfile.gettempdir())}
    said = ", ".join(f"{size / 2**30:.1f} GiB free in {folder}" for folder, size in free.items())
    if min(free.values()) < _LEAST_FREE_BYTES or not os.access(cache, os.W_OK):
        raise InputError(f"too full, or not writable: {said}")
    return said


def dataset(location: str) -> str:
    if not mirror.exists(location):
        raise InputError("missing; mount it on every node, or put it under s3://")
    if not filesystems.is_uri(location) and not os.access(location, os.R_OK):
        raise InputError("not readable")
    return "there"


def tracking_server(address: str) -> str:
    """Without a login, which only the driver needs. `/health` answers even to a host name that is refused."""
    import requests

    path = "api/2.0/mlflow/experiments/search?max_results=1"
    status = requests.get(f"{address.rstrip('/')}/{path}", timeout=_HTTP_SECONDS).status_code
    if status not in (200, 401):
        advice = "; add its name and port to the server's --allowed-hosts" * (status == 403)
        raise InputError(f"{address} answers {status}{advice}")
    return f"{address} answers"
