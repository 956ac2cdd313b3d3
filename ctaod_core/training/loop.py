"""The training loop. It runs under DDP when the caller has started a process group."""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ctaod_core.compilation import CheckedCompile
from ctaod_core.data.batching import prefetch
from ctaod_core.data.records import Images, Targets
from ctaod_core.detectors.base import Detector
from ctaod_core.errors import InputError
from ctaod_core.generalization.combination import Combination, parse_objectives
from ctaod_core.generalization.objective import Batch, Signals
from ctaod_core.generalization.workers import rank_and_workers
from ctaod_core.runtime import Runtime, keep_freed_memory
from ctaod_core.training.batches import TrainingBatches
from ctaod_core.training.settings import TrainingSettings


class TrainingStep(NamedTuple):
    done: int  # steps finished, this one included
    losses: dict[str, Tensor]  # this worker's; reading one waits for the device
    signals: Signals


class _Losses(nn.Module):
    """The objective under autocast, compiled where the runtime asks, as a module that DDP can wrap."""

    def __init__(self, objective: nn.Module, runtime: Runtime) -> None:
        super().__init__()
        self.objective = objective
        self._runtime = runtime
        trained = [parameter for parameter in objective.parameters() if parameter.requires_grad]
        self._run = CheckedCompile(
            self._plain,
            lambda result: torch.stack(list(result[0].values())),
            trained,
            enabled=runtime.compiles,
        )

    def _plain(self, batch: Batch) -> tuple[dict[str, Tensor], Signals]:
        with self._runtime.autocast():
            return self.objective(batch)

    def forward(self, batch: Batch) -> tuple[dict[str, Tensor], Signals]:
        return self._run(batch)


class Trainer:
    """Trains `detector` in place."""

    def __init__(
        self,
        detector: Detector,
        batches: TrainingBatches,
        settings: TrainingSettings,
        runtime: Runtime,
        objectives: Any = None,
    ) -> None:
        """`objectives` are written as in a config, such as "rapt" or {"rapt": {"clusters": 8}}."""
        self.detector, self.done = detector, 0
        self._combination = Combination(detector, parse_objectives(objectives), settings)
        self._combination.to(runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._signal_sums: Signals = {}
        self._batches, self._settings, self._runtime = batches, settings, runtime
        self._rank, self._workers = rank_and_workers()
        if settings.batch_size % self._workers:
            raise InputError(f"batch_size {settings.batch_size} cannot be split over {self._workers} workers")
        if self._workers > 1 and self._combination.gathers(settings.batch_size // self._workers):
            # Each worker checks its compiled step by repeating it, on shapes of its own. A gather in that
            # step would then meet another worker's all-reduce, and both would wait for ever.
            runtime = replace(runtime, compiles=False)
        self._losses: nn.Module = _Losses(self._combination, runtime)
        if self._workers > 1:
            self._losses = nn.parallel.DistributedDataParallel(
                self._losses, broadcast_buffers=False, gradient_as_bucket_view=True
            )
        self._optimizer = _optimizer(self._combination, settings)

    def steps(self) -> Iterator[TrainingStep]:
        keep_freed_memory()
        settings, device = self._settings, self._runtime.device

        def load(step: int) -> tuple[Images, Targets]:
            return self._batches.batch(
                step,
                self._rank,
                self._workers,
                pinned=device.type == "cuda",
                augment=self._combination.augmented,
                clips_boxes=self.detector.clips_boxes,
            )

        self.detector.train()
        for images, targets in prefetch(load, range(self.done, settings.steps)):
            for group in self._optimizer.param_groups:
                group["lr"] = group["peak_lr"] * _lr_factor(self.done, settings)
            step = torch.full((), self.done, device=device)
            losses, signals = self._losses(Batch(images.to(device), targets.to(device), step))
            self._optimizer.zero_grad()
            torch.stack(list(losses.values())).sum().backward()
            nn.utils.clip_grad_norm_(self._combination.parameters(), settings.clip_norm, foreach=True)
            self._optimizer.step()
            self.done += 1
            self._combination.after_step(self.done)
            self._signal_sums = {name: self._signal_sums.get(name, 0) + signals[name] for name in signals}
            yield TrainingStep(self.done, {name: loss.detach() for name, loss in losses.items()}, signals)
        self.detector.load_state_dict(self._combination.exported(self.done))
        self.detector.eval()

    def snapshot(self) -> Detector:
        """A copy of the detector as it would be if training ended now."""
        detector = copy.deepcopy(self.detector).eval()
        detector.load_state_dict(self._combination.exported(self.done))
        return detector

    def mean_signals(self) -> dict[str, Any]:
        return {name: (total / self.done).tolist() for name, total in self._signal_sums.items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "done": self.done,
            "modules": self._combination.state_dict(),
            "signal_sums": self._signal_sums,
            "optimizer": self._optimizer.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.done, self._signal_sums = state["done"], state["signal_sums"]
        self._combination.load_state_dict(state["modules"])
        self._optimizer.load_state_dict(state["optimizer"])


def _lr_factor(step: int, settings: TrainingSettings) -> float:
    warmup = min(1.0, (step + 1) / max(settings.warmup_steps, 1))
    if settings.schedule == "steps":
        return warmup * 0.1 ** sum(step >= round(share * settings.steps) for share in settings.decay_at)
    return warmup * (
        0.5 * (1 + math.cos(math.pi * step / settings.steps)) if settings.schedule == "cosine" else 1
    )


def _optimizer(trained: Combination, settings: TrainingSettings) -> torch.optim.Optimizer:
    in_backbone = set(trained.detector.backbone.parameters())
    grouped: dict[tuple[float, float], list[nn.Parameter]] = {}
    for parameter in trained.parameters():
        if parameter.requires_grad:
            lr = settings.lr * (settings.backbone_lr_factor if parameter in in_backbone else 1)
            decay = settings.weight_decay if parameter.ndim > 1 else 0.0  # none on biases and norms
            grouped.setdefault((lr, decay), []).append(parameter)
    groups = [{"params": own, "peak_lr": lr, "weight_decay": decay} for (lr, decay), own in grouped.items()]
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=0.9, fused=True)
    return torch.optim.AdamW(groups, fused=True)
