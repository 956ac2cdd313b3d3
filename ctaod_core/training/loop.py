"""The training loop. It runs under DDP when the caller has started a process group."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn

from ctaod_core.compilation import CheckedCompile
from ctaod_core.data.batching import prefetch
from ctaod_core.data.records import Images, Targets
from ctaod_core.detectors.base import Detector
from ctaod_core.errors import InputError
from ctaod_core.generalization.plain import PlainObjective
from ctaod_core.runtime import Runtime, keep_freed_memory
from ctaod_core.training.batches import TrainingBatches
from ctaod_core.training.settings import TrainingSettings


class TrainingStep(NamedTuple):
    done: int  # steps finished, this one included
    losses: dict[str, Tensor]  # this worker's; reading one waits for the device


class _Losses(nn.Module):
    """The objective under autocast, compiled where the runtime asks, as a module that DDP can wrap."""

    def __init__(self, objective: nn.Module, runtime: Runtime) -> None:
        super().__init__()
        self.objective = objective
        self._runtime = runtime
        trained = [parameter for parameter in objective.parameters() if parameter.requires_grad]
        self._run = CheckedCompile(
            self._plain, lambda losses: torch.stack(list(losses.values())), trained, enabled=runtime.compiles
        )

    def _plain(self, images: Images, targets: Targets) -> dict[str, Tensor]:
        with self._runtime.autocast():
            return self.objective(images, targets)

    def forward(self, images: Images, targets: Targets) -> dict[str, Tensor]:
        return self._run(images, targets)


class Trainer:
    """Trains `detector` in place."""

    def __init__(
        self, detector: Detector, batches: TrainingBatches, settings: TrainingSettings, runtime: Runtime
    ) -> None:
        self.detector = detector.to(runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.done = 0
        self._batches, self._settings, self._runtime = batches, settings, runtime
        self._rank, self._workers = 0, 1
        if distributed.is_initialized():
            self._rank, self._workers = distributed.get_rank(), distributed.get_world_size()
        if settings.batch_size % self._workers:
            raise InputError(f"batch_size {settings.batch_size} cannot be split over {self._workers} workers")
        self._losses: nn.Module = _Losses(PlainObjective(detector), runtime)
        if self._workers > 1:
            self._losses = nn.parallel.DistributedDataParallel(
                self._losses, broadcast_buffers=False, gradient_as_bucket_view=True
            )
        self._optimizer = _optimizer(detector, settings)

    def steps(self) -> Iterator[TrainingStep]:
        keep_freed_memory()
        settings, device = self._settings, self._runtime.device

        def load(step: int) -> tuple[Images, Targets]:
            return self._batches.batch(step, self._rank, self._workers, pinned=device.type == "cuda")

        self.detector.train()
        for images, targets in prefetch(load, range(self.done, settings.steps)):
            for group in self._optimizer.param_groups:
                group["lr"] = group["peak_lr"] * _lr_factor(self.done, settings)
            losses = self._losses(images.to(device), targets.to(device))
            self._optimizer.zero_grad()
            torch.stack(list(losses.values())).sum().backward()
            nn.utils.clip_grad_norm_(self.detector.parameters(), settings.clip_norm, foreach=True)
            self._optimizer.step()
            self.done += 1
            yield TrainingStep(self.done, {name: loss.detach() for name, loss in losses.items()})
        self.detector.eval()

    def state_dict(self) -> dict[str, Any]:
        return {
            "done": self.done,
            "detector": self.detector.state_dict(),
            "optimizer": self._optimizer.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.done = state["done"]
        self.detector.load_state_dict(state["detector"])
        self._optimizer.load_state_dict(state["optimizer"])


def _lr_factor(step: int, settings: TrainingSettings) -> float:
    warmup = min(1.0, (step + 1) / max(settings.warmup_steps, 1))
    return warmup * 0.5 * (1 + math.cos(math.pi * step / settings.steps))


def _optimizer(detector: Detector, settings: TrainingSettings) -> torch.optim.Optimizer:
    in_backbone = set(detector.backbone.parameters())
    grouped: dict[tuple[float, float], list[nn.Parameter]] = {}
    for parameter in detector.parameters():
        if parameter.requires_grad:
            lr = settings.lr * (settings.backbone_lr_factor if parameter in in_backbone else 1)
            decay = settings.weight_decay if parameter.ndim > 1 else 0.0  # none on biases and norms
            grouped.setdefault((lr, decay), []).append(parameter)
    groups = [{"params": own, "peak_lr": lr, "weight_decay": decay} for (lr, decay), own in grouped.items()]
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=0.9, fused=True)
    return torch.optim.AdamW(groups, fused=True)
