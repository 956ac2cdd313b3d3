"""Building independent stages as Ray tasks."""

from collections.abc import Iterator, Sequence
from typing import Any

import ray
from ray.util.queue import Queue

from ctaod_core.errors import InputError
from ctaod_platform.cluster.capacity import Need
from ctaod_platform.cluster.connection import Cluster
from ctaod_platform.cluster.watch import beside_the_driver
from ctaod_platform.console import progress
from ctaod_platform.failures import KEEPS_DYING, MOST_DEATHS, Lost, Unavailable, cause_of, is_out_of_memory
from ctaod_platform.stages.shards import Shard
from ctaod_platform.stages.statistics import Statistics
from ctaod_platform.store import Store

_RETRIES = 2 * MOST_DEATHS  # Ray counts a task's deaths in all


def build_shards(shards: Sequence[Shard], store: Store, cluster: Cluster) -> None:
    build: Any = ray.remote(num_cpus=1, max_retries=_RETRIES)(Shard.build)
    sizes = {build.remote(shard, store): len(shard.images) for shard in shards}
    with progress("Corrupting images", sum(sizes.values()), "images") as bar:
        for ended in _as_they_end("corrupting images", Need(1), list(sizes), cluster):
            for task in ended:
                if cause := _lack_of_memory(task):
                    raise Unavailable(f"corrupting images: {cause}")
                bar.update(sizes[task])


def build_statistics(stages: Sequence[Statistics], store: Store, cluster: Cluster) -> dict[str, str]:
    """Returns why some did not fit into memory, by their name."""
    need, work = cluster.capacity.trial, "collecting source statistics"
    failures: dict[str, str] = {}
    # One call each, so that the worker exits and frees its GPU memory.
    options: Any = {"num_cpus": need.cpus, "num_gpus": need.gpus, "max_calls": 1, "max_retries": _RETRIES}
    build: Any = ray.remote(**options)(Statistics.build)
    images_done = Queue(actor_options=beside_the_driver())
    names = {build.remote(stage, store, images_done.put): stage.name for stage in stages}
    with progress("Source statistics", total := sum(len(stage.sample) for stage in stages), "images") as bar:
        for ended in _as_they_end(work, need, list(names), cluster):
            failures |= {
                names[task]: f"{work}: {cause}" for task in ended if (cause := _lack_of_memory(task))
            }
            bar.update(min(sum(images_done.get_nowait_batch(images_done.size())), total - bar.n))
    return failures


def _as_they_end(work: str, need: Need, tasks: list[Any], cluster: Cluster) -> Iterator[list[Any]]:
    """Twice a second, those that have ended since."""
    while tasks:
        cluster.watch.look(work, need)
        ended, tasks = ray.wait(tasks, num_returns=len(tasks), timeout=0.5)
        yield ended


def _lack_of_memory(task: Any) -> str | None:
    """Any other failure is raised."""
    try:
        ray.get(task)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, InputError | Lost | Unavailable):
            raise error.cause from None
        if is_out_of_memory(error.cause):
            return cause_of(error.cause)
        raise
    except ray.exceptions.RayError:
        return KEEPS_DYING
    return None
