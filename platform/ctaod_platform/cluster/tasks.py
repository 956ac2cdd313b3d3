"""Building independent stages as Ray tasks."""

from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.util.queue import Queue

from ctaod_core.errors import InputError
from ctaod_platform.cluster.capacity import Need
from ctaod_platform.cluster.connection import Cluster
from ctaod_platform.cluster.watch import beside_the_driver
from ctaod_platform.console import progress
from ctaod_platform.failures import LESS_MEMORY, MOST_DEATHS, Lost, Unavailable, cause_of, is_out_of_memory
from ctaod_platform.stages.shards import Shard
from ctaod_platform.stages.statistics import Statistics
from ctaod_platform.store import Store

_RETRIES = 2 * MOST_DEATHS  # Ray counts a task's deaths in all


def build_shards(shards: Sequence[Shard], store: Store, cluster: Cluster) -> None:
    build: Any = ray.remote(num_cpus=1, max_retries=_RETRIES)(Shard.build)
    sizes = {build.remote(shard, store): len(shard.images) for shard in shards}
    with progress("Corrupting images", sum(sizes.values()), "images") as bar:
        _await(
            "corrupting images",
            Need(1),
            list(sizes),
            cluster,
            lambda done: bar.update(sum(map(sizes.pop, done))),
        )


def build_statistics(stages: Sequence[Statistics], store: Store, cluster: Cluster) -> None:
    need = cluster.capacity.trial
    # One call each, so that the worker exits and frees its GPU memory.
    options: Any = {"num_cpus": need.cpus, "num_gpus": need.gpus, "max_calls": 1, "max_retries": _RETRIES}
    build: Any = ray.remote(**options)(Statistics.build)
    images_done = Queue(actor_options=beside_the_driver())
    tasks = [build.remote(stage, store, images_done.put) for stage in stages]
    with progress("Source statistics", total := sum(len(stage.sample) for stage in stages), "images") as bar:

        def advance(done: list[Any]) -> None:
            bar.update(min(sum(images_done.get_nowait_batch(images_done.size())), total - bar.n))

        _await("collecting source statistics", need, tasks, cluster, advance)


def _await(
    work: str, need: Need, tasks: list[Any], cluster: Cluster, advance: Callable[[list[Any]], object]
) -> None:
    try:
        while tasks:
            cluster.watch.look(work, need)
            done, tasks = ray.wait(tasks, num_returns=len(tasks), timeout=0.5)
            ray.get(done)
            advance(done)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, InputError | Lost | Unavailable):
            raise error.cause from None
        if is_out_of_memory(error.cause):
            raise InputError(f"{work}: {cause_of(error.cause)}") from None
        raise
    except ray.exceptions.RayError:
        raise Unavailable(f"{work}: its process keeps dying, perhaps out of memory; {LESS_MEMORY}") from None
