"""Training source models on Ray Train: DDP, checkpoints, and resuming by the model's key."""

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

from ctaod_core.runtime import DeviceName, Runtime
from ctaod_platform.cluster.connection import Cluster
from ctaod_platform.console import note, progress
from ctaod_platform.lease import is_leased, lease
from ctaod_platform.stages.fitting import Fitting
from ctaod_platform.stages.models import Training
from ctaod_platform.store import Store

_HEARTBEAT_SECONDS = 2
_PATIENCE_SECONDS = 2 * 3600  # the other workers wait while the first scores a checkpoint
_STATE_FILE = "state.pt"


@dataclass(frozen=True)
class _Job:
    training: Training
    store: Store
    device: DeviceName
    workers: int
    threads: int
    compiles: bool | None
    checkpoint_steps: int

    @property
    def scratch(self) -> str:
        return f"scratch/train-{self.training.model.key}"

    @property
    def heartbeat(self) -> str:
        return f"{self.scratch}/heartbeat.json"

    @property
    def lease(self) -> str:
        return f"scratch/lease-{self.training.model.key}"

    @property
    def steps(self) -> int:
        return self.training.recipe.training.steps

    def last_beat(self) -> Any:
        try:
            return self.store.read_json(self.heartbeat)
        except FileNotFoundError:  # not begun, or just finished
            return None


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


def train_models(trainings: Sequence[Training], store: Store, cluster: Cluster) -> dict[str, str]:
    """Side by side, as far as they fit. Returns why some failed, by their model's key."""
    if not trainings:
        return {}
    resources, on_loopback = cluster.resources, cluster.on_loopback
    jobs = deque(
        _Job(
            training,
            store,
            cluster.device,
            *cluster.training_resources(training.recipe.training.batch_size, len(trainings)),
            resources.compile,
            resources.checkpoint_steps,
        )
        for training in trainings
    )
    at_once = min(cluster.concurrent_trainings(max(job.workers for job in jobs)), len(jobs))
    what = trainings[0].model.name if len(jobs) == 1 else f"{len(jobs)} models, {at_once} at a time,"
    note(f"Training {what} on {jobs[0].workers} {cluster.device} worker(s)" + " each" * (len(jobs) > 1))
    # A task only waits for its trainer, so it holds no CPU that the trainer's workers need.
    start = ray.remote(num_cpus=0)(_train)
    running: dict[Any, _Job] = {}
    failures, finished = {}, 0
    with progress("Training", sum(job.steps for job in jobs), "steps") as bar:
        while jobs or running:
            while jobs and len(running) < at_once:
                job = jobs.popleft()
                if is_leased(store, job.lease):
                    note(f"Another job may be training {job.training.model.name}; waiting for it")
                running[start.remote(job, on_loopback)] = job
            for task in ray.wait(list(running), timeout=_HEARTBEAT_SECONDS)[0]:
                job = running.pop(task)
                finished += job.steps
                if cause := _failure_of(task, job):
                    failures[job.training.model.key] = cause
            beats = [beat for job in running.values() if (beat := job.last_beat())]
            bar.set_postfix_str(", ".join(f"loss {beat['loss']}" for beat in beats[:2]), refresh=False)
            bar.update(finished + sum(beat["step"] for beat in beats) - bar.n)
    return failures


def _failure_of(task: Any, job: _Job) -> str:
    try:
        ray.get(task)
    except ray.exceptions.RayError as error:  # Its checkpoints stay, for the next run.
        return f"training {job.training.model.name} failed: {str(error).strip().splitlines()[-1]}"
    if job.training.model.is_in(job.store):
        return ""
    lr = job.training.recipe.training.lr
    return f"training diverged: the weights are no longer finite; lower training.lr from {lr}"


def _train(job: _Job, on_loopback: bool) -> None:
    store, model = job.store, job.training.model
    with lease(store, job.lease):
        if not model.is_in(store):
            _fit(job, on_loopback)
            store.delete_folder(job.scratch)


def _fit(job: _Job, on_loopback: bool) -> None:
    store, on_gpu = job.store, job.device == "cuda"
    trainer = TorchTrainer(
        _train_on_worker,
        train_loop_config={"job": ray.put(job)},
        torch_config=(_LoopbackConfig if on_loopback else TorchConfig)(
            "nccl" if on_gpu else "gloo", timeout_s=_PATIENCE_SECONDS
        ),
        scaling_config=train.ScalingConfig(
            num_workers=job.workers, use_gpu=on_gpu, resources_per_worker={"CPU": job.threads}
        ),
        # Ray Train resumes whatever has the same name, so the name holds the hash of the whole recipe.
        run_config=train.RunConfig(
            name=Path(job.scratch).name,
            storage_path=store.path("scratch"),
            storage_filesystem=store.filesystem,
            failure_config=train.FailureConfig(max_failures=2),
            checkpoint_config=train.CheckpointConfig(num_to_keep=2),
        ),
    )
    trainer.fit()


def _train_on_worker(config: dict[str, Any]) -> None:
    job: _Job = ray.get(config["job"])
    torch.set_num_threads(job.threads)
    settings = job.training.recipe.training
    images = settings.steps * settings.batch_size // job.workers
    fitting = Fitting(job.training, Runtime.select(job.device, settings.precision, job.compiles, images))
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            fitting.load_state_dict(
                torch.load(Path(folder) / _STATE_FILE, map_location="cpu", weights_only=True)
            )

    last_beat = 0.0
    for step in fitting.steps():
        is_last = step.done == job.steps
        if fitting.leads and time.monotonic() - last_beat > _HEARTBEAT_SECONDS:
            last_beat = time.monotonic()
            job.store.write_json(
                job.heartbeat, {"step": step.done, "loss": f"{sum(step.losses.values()):.3f}"}
            )
        if is_last or step.done % job.checkpoint_steps == 0:
            # All workers hold the same weights, so all stop together; a retry would only diverge again.
            if not fitting.is_finite():
                return
            if not is_last:
                _checkpoint(fitting, step.done)
    if fitting.leads:
        fitting.write(job.store)


def _checkpoint(fitting: Fitting, step: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if fitting.leads:
            torch.save(fitting.state_dict(), Path(folder) / _STATE_FILE)
        train.report(
            {"step": step}, checkpoint=train.Checkpoint.from_directory(folder) if fitting.leads else None
        )
