"""One worker's part in turning a recipe into a stored model."""

import io
import math
import time
from collections.abc import Iterator

import safetensors.torch
import torch

from ctaod_core.detectors.checkpoints import detector_bytes
from ctaod_core.detectors.pyramid_detector import build_detector
from ctaod_core.generalization.objectives.rapt import WEIGHT_EDGES
from ctaod_core.generalization.workers import rank_and_workers
from ctaod_core.runtime import Runtime
from ctaod_core.training.batches import TrainingBatches
from ctaod_core.training.checkpoint_choice import CheckpointChoice
from ctaod_core.training.loop import Trainer, TrainingStep
from ctaod_platform.mirror import on_this_node
from ctaod_platform.stages.checkpoints import as_tensor
from ctaod_platform.stages.models import Training
from ctaod_platform.store import Store

_CURVE_POINTS = 200


class Fitting:
    """Only the leading worker keeps a record, scores checkpoints and writes the model."""

    def __init__(self, training: Training, runtime: Runtime) -> None:
        recipe, settings = training.recipe, training.recipe.training
        self._model, self._settings = training.model, settings
        rank, self._workers = rank_and_workers()
        self.leads = rank == 0
        torch.manual_seed(settings.seed)
        self._detector = build_detector(recipe.model, recipe.classes, pretrained=settings.pretrained)
        self._detector.backbone.freeze_stages(settings.frozen_stages)
        repeats = [dataset.repeat for dataset in recipe.datasets]
        batches = TrainingBatches(
            [*map(on_this_node, training.datasets)], repeats, settings, recipe.model.short_side
        )
        objectives = {name: own.plain() for name, own in recipe.objectives.items()}
        self._trainer = Trainer(self._detector, batches, settings, runtime, objectives)
        self._choice = CheckpointChoice([*map(on_this_node, training.held_out)], runtime, settings.long_side)
        count = settings.scored_checkpoints if training.held_out else 0
        self._scored_steps = {math.ceil(settings.steps * (n + 1) / count) for n in range(count)}
        self._curve: list[dict[str, float]] = []
        self._seconds = 0.0

    def steps(self) -> Iterator[TrainingStep]:
        period, started = math.ceil(self._settings.steps / _CURVE_POINTS), time.perf_counter()
        for step in self._trainer.steps():
            if self.leads and step.done % period == 0:
                values = {
                    name: float(each) for name, each in (step.losses | step.signals).items() if not each.ndim
                }
                self._curve.append(
                    {"step": step.done, **{k: v for k, v in values.items() if math.isfinite(v)}}
                )
            self._seconds += time.perf_counter() - started
            if self.leads and step.done in self._scored_steps and self.is_finite():
                self._choice.consider(step.done, self._trainer.snapshot())
                self._curve.append({"step": step.done, "held_out_mAP": self._choice.scores[step.done]})
            yield step
            started = time.perf_counter()

    def is_finite(self) -> bool:
        return all(parameter.isfinite().all() for parameter in self._detector.parameters())

    def write(self, store: Store) -> None:
        settings = self._settings
        if self._choice.scores:
            self._detector.load_state_dict(self._choice.weights)
        signals = self._trainer.mean_signals()
        shares = signals.pop("weight_shares", None)
        metrics = {
            **signals,
            "chosen_step": self._choice.step if self._choice.scores else settings.steps,
            "training_fps": settings.steps * settings.batch_size / self._seconds,
            "training_workers": self._workers,
            "training_threads": torch.get_num_threads(),
        }
        weights = {"weights": {"edges": WEIGHT_EDGES, "shares": shares}} if shares else {}
        store.write_json(self._model.record_file, {"metrics": metrics, "curve": self._curve, **weights})
        store.write(self._model.file, detector_bytes(self._detector))
        store.delete(self._model.checkpoint_file)

    def save(self, store: Store) -> None:
        parts = {"trainer": self._trainer.state_dict(), "choice": self._choice.state_dict()}
        torch.save({**parts, "curve": self._curve, "seconds": self._seconds}, file := io.BytesIO())
        store.write(
            self._model.checkpoint_file, safetensors.torch.save({"state": as_tensor(file.getvalue())})
        )

    def resume(self, checkpoint: bytes) -> None:
        file = io.BytesIO(safetensors.torch.load(checkpoint)["state"].numpy().tobytes())
        state = torch.load(file, map_location="cpu", weights_only=True)
        self._trainer.load_state_dict(state["trainer"])
        self._choice.load_state_dict(state["choice"])
        self._curve, self._seconds = state["curve"], state["seconds"]
