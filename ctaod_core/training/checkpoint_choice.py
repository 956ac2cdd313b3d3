"""Keeping the weights that score best on held-out images."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from torch import Tensor

from ctaod_core.adaptation.loop import run_stream
from ctaod_core.adaptation.method import Context
from ctaod_core.adaptation.methods.direct import Direct, DirectSettings
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.streams import Segment
from ctaod_core.detectors.base import Detector
from ctaod_core.runtime import Runtime


class CheckpointChoice:
    def __init__(self, held_out: Sequence[Dataset], runtime: Runtime, long_side: int | None = None) -> None:
        self._segments = [Segment(dataset.name, dataset) for dataset in held_out]
        self._context, self._long_side = Context(Runtime(runtime.device, runtime.dtype)), long_side
        self.scores: dict[int, float] = {}  # mAP by step, each dataset counting the same
        self.weights: dict[str, Tensor] = {}

    @property
    def step(self) -> int:
        """Of equal scores, the later."""
        return max(self.scores, key=lambda step: (self.scores[step], step))

    def consider(self, step: int, detector: Detector) -> None:
        domains = run_stream(
            Direct(detector, DirectSettings(), self._context), self._segments, long_side=self._long_side
        )
        self.scores[step] = fmean(domain.scores["mAP"] for domain in domains)
        if self.step == step:
            self.weights = {
                name: tensor.to("cpu", copy=True) for name, tensor in detector.state_dict().items()
            }

    def state_dict(self) -> dict[str, Any]:
        return {"scores": self.scores, "weights": self.weights}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.scores, self.weights = state["scores"], state["weights"]
