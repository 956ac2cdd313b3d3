"""Watching a cluster while work waits for it: nodes come and go, and Ray alone would wait for ever."""

import time
from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ctaod_core.errors import InputError
from ctaod_platform.cluster.capacity import Need, live_nodes
from ctaod_platform.console import note
from ctaod_platform.failures import Unavailable

_SECONDS_BETWEEN_LOOKS = 2


def on_node(node_id: str) -> dict[str, Any]:
    """Options of a task or an actor that takes none of that node's resources."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


def beside_the_driver() -> dict[str, Any]:
    """For what must outlive a preempted worker."""
    return on_node(ray.get_runtime_context().get_node_id())


def working_nodes() -> dict[str, str]:
    """Their names, by id."""
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    return {node["NodeID"]: node["NodeManagerHostname"] for node in nodes}


class Watch:
    def __init__(self, wait_seconds: float, *, autoscales: bool) -> None:
        self._wait_seconds, self._autoscales = wait_seconds, autoscales
        self._looked = -float("inf")
        self._waiting_since: float | None = None
        self._probe: Callable[[], None] | None = None
        self._probed: set[str] = set()
        self._probing: dict[Any, str] = {}

    def probe_with(self, probe: Callable[[], None]) -> None:
        """Runs it on every node now, and later on each that joins."""
        self._probe, self._probed = probe, set()
        self._probe_new_nodes(None)

    def look(self, work: str, need: Need) -> None:
        """Call it often. Nodes that are busy with other work have no deadline; absent ones have."""
        if (now := time.monotonic()) - self._looked < _SECONDS_BETWEEN_LOOKS:
            return
        self._looked = now
        self._probe_new_nodes(0)
        if (slots := need.slots_on(live_nodes())) >= need.workers:
            self._waiting_since = None
            return
        lack = f"{work} needs {need}, and the nodes that are up fit {slots}"
        if self._waiting_since is None:
            self._waiting_since = now
            awaited = "the autoscaler" if self._autoscales else "a node to join"
            note(f"Waiting for {awaited}, for up to {self._wait_seconds:g} seconds: {lack}")
        elif now - self._waiting_since > self._wait_seconds:
            advice = ", or lower resources.training_workers" if need.workers > 1 else ""
            raise Unavailable(
                f"gave up after {self._wait_seconds:g} seconds (resources.wait_seconds): {lack}; "
                f"look for pending pods or a used-up quota{advice}"
            )

    def _probe_new_nodes(self, timeout: float | None) -> None:
        for node, name in working_nodes().items():
            if self._probe and node not in self._probed:
                self._probed.add(node)
                self._probing[ray.remote(_call).options(**on_node(node)).remote(self._probe)] = name
        tasks = list(self._probing)
        for task in ray.wait(tasks, num_returns=len(tasks), timeout=timeout)[0] if tasks else ():
            name = self._probing.pop(task)
            try:
                ray.get(task)
            except ray.exceptions.RayTaskError as error:
                if isinstance(error.cause, InputError):
                    raise InputError(f"node {name} cannot work for this job: {error.cause}") from None
            except ray.exceptions.RayError:  # it has left again
                continue


def _call(function: Callable[[], None]) -> None:
    function()
