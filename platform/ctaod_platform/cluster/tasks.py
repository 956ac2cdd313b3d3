"""Building independent stages as Ray tasks."""

from collections.abc import Sequence
from typing import Any

import ray
from ray.util.queue import Queue

from ctaod_core.errors import InputError
from ctaod_platform.cluster.connection import Cluster
from ctaod_platform.console import progress
from ctaod_platform.stages.shards import Shard
from ctaod_platform.stages.statistics import Statistics
from ctaod_platform.store import Store


def build_shards(shards: Sequence[Shard], store: Store) -> None:
    build = ray.remote(num_cpus=1)(Shard.build)
    sizes = {build.remote(shard, store): len(shard.images) for shard in shards}
    with progress("Corrupting images", sum(sizes.values()), "images") as bar:
        while sizes:
            bar.update(sum(sizes.pop(task) for task in _finished(list(sizes))))


def build_statistics(stages: Sequence[Statistics], store: Store, cluster: Cluster) -> None:
    cpus, gpus = cluster.trial_resources()
    # One call each, so that the worker exits and frees its GPU memory.
    build: Any = ray.remote(num_cpus=cpus, num_gpus=gpus, max_calls=1)(Statistics.build)
    images_done = Queue(actor_options={"num_cpus": 0})
    running = {build.remote(stage, store, images_done.put) for stage in stages}
    with progress("Source statistics", sum(len(stage.sample) for stage in stages), "images") as bar:
        while running:
            running.difference_update(_finished(list(running)))
            bar.update(sum(images_done.get_nowait_batch(images_done.size())))
    images_done.shutdown(force=True)


def _finished(tasks: list[Any]) -> list[Any]:
    done, _ = ray.wait(tasks, num_returns=len(tasks), timeout=0.5)
    try:
        ray.get(done)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, InputError):
            raise error.cause from None
        raise
    return done
