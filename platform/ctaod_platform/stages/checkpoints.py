"""A trial between two batches: all that it needs to go on in another process."""

import json
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch
from torch import Tensor

from ctaod_core.adaptation.loop import DomainProgress
from ctaod_core.metrics.predictions import Predictions
from ctaod_platform.stages.trial_files import predictions_in, predictions_table
from ctaod_platform.store import parquet_bytes, parquet_table

_STATE = "method."


def checkpoint_file(trial_id: str) -> str:
    return f"trials/{trial_id}/checkpoint.safetensors"


def as_tensor(file: bytes) -> Tensor:
    """So that one safetensors file can hold other files."""
    return torch.tensor(np.frombuffer(file, np.uint8))


class Checkpoint(NamedTuple):
    state: dict[str, Tensor]  # the method's
    domains: list[dict[str, Any]]  # the finished ones, whose predictions are in the trial's folder
    steps: pa.Table  # of every batch so far
    current: DomainProgress
    peak_memory_mb: float
    shared_steps: int  # the first batches, which another trial computed

    def to_bytes(self) -> bytes:
        images, seconds, warmup_seconds, predictions, _ = self.current
        about = {
            "domains": self.domains,
            "current": {"images": images, "seconds": seconds, "warmup_seconds": warmup_seconds},
            "peak_memory_mb": self.peak_memory_mb,
            "shared_steps": self.shared_steps,
        }
        files = {"about": json.dumps(about).encode(), "steps": parquet_bytes(self.steps)}
        if predictions:
            files["predictions"] = parquet_bytes(predictions_table(Predictions.join(predictions)))
        tensors = {name: as_tensor(data) for name, data in files.items()}
        return safetensors.torch.save(tensors | {_STATE + name: each for name, each in self.state.items()})

    @classmethod
    def from_bytes(cls, data: bytes) -> "Checkpoint":
        tensors = safetensors.torch.load(data)
        state = {
            name.removeprefix(_STATE): tensors.pop(name) for name in [*tensors] if name.startswith(_STATE)
        }
        about = json.loads(tensors.pop("about").numpy().tobytes())
        tables = {name: parquet_table(each.numpy().tobytes()) for name, each in tensors.items()}
        earlier = sum(domain["forward_steps"] for domain in about["domains"])
        current = DomainProgress(
            **about.pop("current"),
            predictions=[predictions_in(tables["predictions"])] if "predictions" in tables else [],
            steps=[
                {name: value for name, value in step.items() if name != "domain" and value is not None}
                for step in tables["steps"][earlier:].to_pylist()
            ],
        )
        return cls(state, steps=tables["steps"], current=current, **about)
