"""Training source models on Ray Train. Checkpoints go to the store, where a new try finds them."""

import tempfile
import time
import uuid
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
import torch
from ray import train
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer
from ray.util.queue import Queue

from ctaod_core.errors import InputError
from ctaod_core.runtime import DeviceName, Runtime
from ctaod_platform.cluster.capacity import Need
from ctaod_platform.cluster.cleaner import with_watchful_cleaner
from ctaod_platform.cluster.connection import Cluster
from ctaod_platform.cluster.watch import beside_the_driver
from ctaod_platform.console import note, progress
from ctaod_platform.failures import LESS_MEMORY, Deaths, cause_of, is_out_of_memory
from ctaod_platform.specs import Resources
from ctaod_platform.stages.fitting import Fitting
from ctaod_platform.stages.models import Training
from ctaod_platform.store import Store, if_stored

_BEAT_SECONDS = 2
_PATIENCE_SECONDS = 2 * 3600  # the other workers wait while the first scores a checkpoint


@dataclass(frozen=True)
class _Job:
    training: Training
    store: Store
    device: DeviceName
    need: Need
    resources: Resources
    beats: Queue  # takes the model's key, the step and the loss

    @property
    def key(self) -> str:
        return self.training.model.key

    @property
    def steps(self) -> int:
        return self.training.recipe.training.steps


class _FileRendezvous(Backend):
    """PyTorch's TCP rendezvous listens on every interface. Workers on one machine can meet in a file."""

    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        meeting = (Path(tempfile.gettempdir()) / f"ctaod-{uuid.uuid4().hex}").as_uri()
        worker_group.execute(_join_group, backend_config.backend, meeting, backend_config.timeout_s)


def _join_group(backend: str, meeting: str, seconds: int) -> None:
    context = train.get_context()
    torch.distributed.init_process_group(
        backend,
        meeting,
        timedelta(seconds=seconds),
        world_size=context.get_world_size(),
        rank=context.get_world_rank(),
    )


class _LoopbackConfig(TorchConfig):
    @property
    def backend_cls(self) -> Any:
        return _FileRendezvous


class _Trainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        return with_watchful_cleaner(super()._create_default_callbacks())  # type: ignore[misc]


def train_models(trainings: Sequence[Training], store: Store, cluster: Cluster) -> dict[str, str]:
    """Side by side, as far as they fit. Returns why some failed, by their model's key."""
    if not trainings:
        return {}
    capacity, beats = cluster.capacity, Queue(actor_options=beside_the_driver())
    needs = [capacity.training(each.recipe.training.batch_size, len(trainings)) for each in trainings]
    jobs = deque(
        _Job(training, store, cluster.device, need, cluster.resources, beats)
        for training, need in zip(trainings, needs, strict=True)
    )
    at_once = min(capacity.concurrent_trainings(max(need.workers for need in needs)), len(jobs))
    what = trainings[0].model.name if len(jobs) == 1 else f"{len(jobs)} models, {at_once} at a time,"
    note(f"Training {what} on {needs[0].workers} {cluster.device} worker(s)" + " each" * (len(jobs) > 1))
    # A task only waits for its trainer, so it holds no CPU that the trainer's workers need.
    start: Any = ray.remote(**beside_the_driver(), max_retries=0)(_train)
    running: dict[Any, _Job] = {}
    failures, reached, deaths = {}, dict.fromkeys((job.key for job in jobs), 0), Deaths()
    with progress("Training", sum(job.steps for job in jobs), "steps") as bar:
        while jobs or running:
            while jobs and len(running) < at_once:
                job = jobs.popleft()
                running[start.remote(job, cluster.is_one_private_node)] = job
            cluster.watch.look("training", max(job.need for job in running.values()))
            ended = ray.wait(list(running), timeout=_BEAT_SECONDS)[0]
            for key, step, loss in beats.get_nowait_batch(beats.size()):
                reached[key] = step
                bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
            for task in ended:
                job = running.pop(task)
                cause, may_pass = _failure_of(task, job)
                if may_pass and not deaths.is_final(job.key, reached[job.key]):
                    note(
                        f"Training {job.training.model.name} lost a worker, and goes on from its last "
                        "checkpoint"
                    )
                    jobs.appendleft(job)
                    continue
                reached[job.key] = job.steps
                cluster.claims.release([job.key])
                if cause:
                    failures[job.key] = cause
            bar.update(sum(reached.values()) - bar.n)
    return failures


def _failure_of(task: Any, job: _Job) -> tuple[str, bool]:
    """Why it made no model, and whether another try might."""
    try:
        cause, may_pass = ray.get(task)
    except ray.exceptions.RayError as error:
        cause, may_pass = str(error).strip().splitlines()[-1], True
    if job.training.model.is_in(job.store):
        return "", False
    if cause:
        return f"training {job.training.model.name} failed: {cause}", may_pass
    lr = job.training.recipe.training.lr
    return f"training diverged: the weights are no longer finite; lower training.lr from {lr}", False


def _train(job: _Job, is_one_private_node: bool) -> tuple[str, bool]:
    if job.training.model.is_in(job.store):  # by another job
        return "", False
    # Read once, so that all workers start from the same one.
    checkpoint, on_gpu = if_stored(job.store.read, job.training.model.checkpoint_file), job.device == "cuda"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as unused:
        trainer = _Trainer(
            _train_on_worker,
            train_loop_config={"work": ray.put((job, checkpoint))},
            torch_config=(_LoopbackConfig if is_one_private_node else TorchConfig)(
                "nccl" if on_gpu else "gloo", timeout_s=_PATIENCE_SECONDS
            ),
            scaling_config=train.ScalingConfig(
                num_workers=job.need.workers, use_gpu=on_gpu, resources_per_worker={"CPU": job.need.cpus}
            ),
            run_config=train.RunConfig(name=Path(unused).name, storage_path=unused),
        )
        try:
            trainer.fit()
        except train.WorkerGroupError as error:
            return _explained(list(error.worker_failures.values()))
    return "", False


def _explained(errors: Sequence[BaseException]) -> tuple[str, bool]:
    """When one worker dies, the others fail too, with errors that say little."""
    for error in errors:
        if isinstance(error, InputError) or is_out_of_memory(error):
            return cause_of(error), False
    return f"{cause_of(errors[0]).splitlines()[0]}; if it ran out of memory, {LESS_MEMORY}", True


def _train_on_worker(config: dict[str, Any]) -> None:
    job, checkpoint = ray.get(config["work"])
    torch.set_num_threads(job.need.cpus)
    settings = job.training.recipe.training
    images = settings.steps * settings.batch_size // job.need.workers
    runtime = Runtime.select(job.device, settings.precision, job.resources.compile, images)
    fitting, last_beat = Fitting(job.training, runtime), 0.0
    if checkpoint:
        fitting.resume(checkpoint)
    for step in fitting.steps():
        is_last = step.done == job.steps
        if fitting.leads and time.monotonic() - last_beat > _BEAT_SECONDS:
            last_beat = time.monotonic()
            job.beats.put((job.key, step.done, float(sum(step.losses.values()))))
        if is_last or step.done % job.resources.checkpoint_steps == 0:
            # All workers hold the same weights, so all stop together; a retry would only diverge again.
            if not fitting.is_finite():
                return
            if fitting.leads and not is_last:
                fitting.save(job.store)
    if fitting.leads:
        fitting.write(job.store)
