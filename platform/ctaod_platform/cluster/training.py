"""Training a source model on Ray Train: DDP, checkpoints, and resuming by the model's key."""

import math
import tempfile
import threading
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import torch
from ray import train
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer

from ctaod_core.detectors.checkpoints import detector_bytes
from ctaod_core.detectors.faster_rcnn import FasterRcnn
from ctaod_core.errors import InputError
from ctaod_core.runtime import DeviceName, Runtime
from ctaod_core.training.batches import TrainingBatches
from ctaod_core.training.loop import Trainer
from ctaod_platform.cluster.connection import Cluster
from ctaod_platform.console import note, progress
from ctaod_platform.lease import lease
from ctaod_platform.stages.models import Training
from ctaod_platform.store import Store

_CURVE_POINTS = 200
_HEARTBEAT_SECONDS = 2
_STATE_FILE = "state.pt"


@dataclass(frozen=True)
class _Job:
    training: Training
    store: Store
    device: DeviceName
    threads: int
    compiles: bool | None
    checkpoint_steps: int

    @property
    def scratch(self) -> str:
        return f"scratch/train-{self.training.model.key}"

    @property
    def heartbeat(self) -> str:
        return f"{self.scratch}/heartbeat.json"


class _FileRendezvous(Backend):
    """PyTorch's TCP rendezvous listens on every interface. Workers on one machine can meet in a file."""

    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        meeting = (Path(tempfile.gettempdir()) / f"ctaod-{uuid.uuid4().hex}").as_uri()
        worker_group.execute(_join_group, backend_config.backend, meeting)


def _join_group(backend: str, meeting: str) -> None:
    context = train.get_context()
    torch.distributed.init_process_group(
        backend, meeting, world_size=context.get_world_size(), rank=context.get_world_rank()
    )


class _LoopbackConfig(TorchConfig):
    @property
    def backend_cls(self) -> Any:
        return _FileRendezvous


def train_model(training: Training, store: Store, cluster: Cluster) -> None:
    with lease(store, f"scratch/lease-{training.model.key}", "training this model"):
        if not store.exists(training.model.file):
            _fit(training, store, cluster)


def _fit(training: Training, store: Store, cluster: Cluster) -> None:
    settings, on_gpu = training.recipe.training, cluster.device == "cuda"
    workers, threads = cluster.training_resources(settings.batch_size)
    job = _Job(
        training,
        store,
        cluster.device,
        threads,
        cluster.resources.compile,
        cluster.resources.checkpoint_steps,
    )
    trainer = TorchTrainer(
        _train_on_worker,
        train_loop_config={"job": ray.put(job)},
        torch_config=(_LoopbackConfig if cluster.on_loopback else TorchConfig)("nccl" if on_gpu else "gloo"),
        scaling_config=train.ScalingConfig(
            num_workers=workers, use_gpu=on_gpu, resources_per_worker={"CPU": threads}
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
    note(f"Training {training.model.name} on {workers} {cluster.device} worker(s)")
    finished = threading.Event()
    watcher = threading.Thread(target=_show_progress, args=(job, finished), daemon=True)
    watcher.start()
    try:
        trainer.fit()
    finally:
        finished.set()
        watcher.join()
    store.delete_folder(job.scratch)
    if not store.exists(training.model.file):
        raise InputError(
            f"training diverged: the weights are no longer finite; lower training.lr from {settings.lr}"
        )


def _show_progress(job: _Job, finished: threading.Event) -> None:
    with progress("Training", job.training.recipe.training.steps, "steps") as bar:
        stopping = False
        while not stopping:
            stopping = finished.wait(_HEARTBEAT_SECONDS)
            if job.store.exists(job.heartbeat):
                beat = job.store.read_json(job.heartbeat)
                bar.set_postfix_str(f"loss {beat['loss']}", refresh=False)
                bar.update(beat["step"] - bar.n)


def _train_on_worker(config: dict[str, Any]) -> None:
    job: _Job = ray.get(config["job"])
    recipe, settings = job.training.recipe, job.training.recipe.training
    torch.set_num_threads(job.threads)
    torch.manual_seed(settings.seed)
    detector = FasterRcnn(recipe.model, recipe.classes, pretrained=settings.pretrained)
    detector.backbone.freeze_stages(settings.frozen_stages)
    repeats = [dataset.repeat for dataset in recipe.datasets]
    batches = TrainingBatches(job.training.datasets, repeats, settings, recipe.model.short_side)
    trainer = Trainer(
        detector, batches, settings, Runtime.select(job.device, settings.precision, job.compiles)
    )

    curve: list[dict[str, float]] = []
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            state = torch.load(Path(folder) / _STATE_FILE, map_location="cpu", weights_only=True)
        trainer.load_state_dict(state["trainer"])
        curve = state["curve"]

    leads = train.get_context().get_world_rank() == 0
    curve_period, last_beat = math.ceil(settings.steps / _CURVE_POINTS), 0.0
    for step in trainer.steps():
        is_last = step.done == settings.steps
        if leads and step.done % curve_period == 0:
            curve.append({"step": step.done, **{name: float(loss) for name, loss in step.losses.items()}})
        if leads and (is_last or time.monotonic() - last_beat > _HEARTBEAT_SECONDS):
            last_beat = time.monotonic()
            job.store.write_json(
                job.heartbeat, {"step": step.done, "loss": f"{sum(step.losses.values()):.3f}"}
            )
        if is_last or step.done % job.checkpoint_steps == 0:
            # All workers hold the same weights, so all stop together; a retry would only diverge again.
            if not all(parameter.isfinite().all() for parameter in detector.parameters()):
                return
            if not is_last:
                _checkpoint(trainer, curve, leads)
    if leads:
        job.store.write_json(job.training.model.curve_file, curve)
        job.store.write(job.training.model.file, detector_bytes(detector))


def _checkpoint(trainer: Trainer, curve: list[dict[str, float]], leads: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if leads:
            torch.save({"trainer": trainer.state_dict(), "curve": curve}, Path(folder) / _STATE_FILE)
        train.report(
            {"step": trainer.done}, checkpoint=train.Checkpoint.from_directory(folder) if leads else None
        )
