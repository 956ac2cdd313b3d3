"""What fits on a cluster's nodes, counting those that its autoscaler may add."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ray

from ctaod_core.data.files import read_yaml
from ctaod_core.errors import InputError
from ctaod_core.runtime import DeviceName
from ctaod_platform.console import note
from ctaod_platform.specs import Resources

_CPUS_BESIDE_A_GPU = 4  # for decoding
_MAX_CPU_TRAINING_WORKERS = 4
_MAX_TRAINING_THREADS = 8
_MAX_NODES_OF_A_KIND = 1000  # KubeRay's default is two billion


class Nodes(NamedTuple):
    cpus: int  # of each
    gpus: int
    copies: int = 1

    @classmethod
    def having(cls, resources: Mapping[str, float], copies: int = 1) -> "Nodes":
        return cls(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)), copies)


class Need(NamedTuple):
    """Of one piece of work, whose workers start together."""

    cpus: int
    gpus: float = 0
    workers: int = 1

    def slots_on(self, nodes: Sequence[Nodes]) -> int:
        """How many such workers fit."""
        return sum(
            each.copies
            * min(each.cpus // self.cpus, each.gpus * int(1 / self.gpus) if self.gpus else each.cpus)
            for each in nodes
        )

    def __str__(self) -> str:
        return f"{self.workers} worker(s) with {self.cpus} CPU(s) and {self.gpus:g} GPU(s)"


def live_nodes() -> list[Nodes]:
    return [Nodes.having(node["Resources"]) for node in ray.nodes() if node["Alive"]]


def autoscaled_nodes() -> list[Nodes]:
    """All that the cluster can grow to, or none if it does not grow. Ray's own API does not tell."""
    config = _kuberay_config() if "RAY_CLUSTER_NAMESPACE" in os.environ else _launcher_config()
    most = config.get("max_workers", _MAX_NODES_OF_A_KIND)
    nodes = []
    for name, kind in config.get("available_node_types", {}).items():
        copies = min(kind.get("max_workers", most), most, _MAX_NODES_OF_A_KIND)
        nodes.append(Nodes.having(kind.get("resources", {}), copies + (name == config.get("head_node_type"))))
    return [each for each in nodes if each.copies and each.cpus]


def _kuberay_config() -> dict[str, Any]:
    """An autoscaling cluster's head may read its own RayCluster."""
    from ray.autoscaler._private.kuberay import autoscaling_config, node_provider

    try:
        client = node_provider.KubernetesHttpApiClient(os.environ["RAY_CLUSTER_NAMESPACE"])
        cluster = client.get(f"rayclusters/{os.environ['RAY_CLUSTER_NAME']}")
    except OSError as error:
        note(f"Counting only the nodes that are up, since the RayCluster cannot be read: {error}")
        return {}
    grows = cluster["spec"].get("enableInTreeAutoscaling")
    return autoscaling_config._derive_autoscaling_config_from_ray_cr(cluster) if grows else {}


def _launcher_config() -> dict[str, Any]:
    """`ray up` leaves it on the head."""
    path = Path.home() / "ray_bootstrap_config.yaml"
    return dict(read_yaml(path)) if path.exists() else {}


class Capacity:
    """Refuses at once what can never fit."""

    def __init__(self, resources: Resources, nodes: Sequence[Nodes], place: str) -> None:
        self._resources = resources
        has_gpu = any(each.gpus for each in nodes)
        if resources.device == "cuda" and not has_gpu:
            raise InputError(f"resources.device is cuda, but {place} has no GPU; set it to cpu or auto")
        self.device: DeviceName = "cuda" if has_gpu and resources.device != "cpu" else "cpu"
        self._nodes = [each for each in nodes if each.gpus or self.device == "cpu"]
        gpus = resources.gpus_per_trial if self.device == "cuda" else 0
        shares = [each.cpus * gpus // each.gpus for each in self._nodes] if gpus else [1]
        self.trial = Need(resources.cpus_per_trial or max(int(min(_CPUS_BESIDE_A_GPU, *shares)), 1), gpus)
        self.concurrent_trials = self.trial.slots_on(self._nodes)
        if not self.concurrent_trials:
            raise InputError(
                f"a trial needs {self.trial.cpus} CPUs (resources.cpus_per_trial), "
                f"but no node has over {max(each.cpus for each in self._nodes)}"
            )

    def training(self, batch_size: int, models: int = 1) -> Need:
        """For one of so many models that share the cluster."""
        gpus, fit = int(self.device == "cuda"), self.concurrent_trainings(1)
        share = max(fit // models, 1)
        most = min(share, batch_size if gpus else _MAX_CPU_TRAINING_WORKERS)
        workers = self._resources.training_workers or max(
            n for n in range(1, most + 1) if batch_size % n == 0
        )
        if workers > fit:
            raise InputError(
                f"resources.training_workers is {workers}, but the {'GPUs' if gpus else 'CPUs'} fit {fit}"
            )
        if batch_size % workers:
            raise InputError(
                f"resources.training_workers is {workers}, which does not divide the batch of {batch_size}"
            )
        busy = workers * min(self.concurrent_trainings(workers), models)
        needs = (Need(cpus, gpus, workers) for cpus in range(1, _MAX_TRAINING_THREADS + 1))
        return max(need for need in needs if need.slots_on(self._nodes) >= busy)

    def concurrent_trainings(self, workers: int) -> int:
        return Need(1, int(self.device == "cuda")).slots_on(self._nodes) // workers
