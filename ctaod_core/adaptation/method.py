"""What every adaptation method is. It sees images only: never labels, never domain boundaries."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ctaod_core.adaptation.parts import Part, parts_of
from ctaod_core.adaptation.statistics import StatisticsKind
from ctaod_core.compilation import CheckedCompile, agree
from ctaod_core.data.records import Detections, Images
from ctaod_core.detectors.base import Detector
from ctaod_core.detectors.precision import frozen_copy
from ctaod_core.detectors.unpadded import unpadded
from ctaod_core.errors import InputError
from ctaod_core.graphs import Graphs
from ctaod_core.runtime import Runtime
from ctaod_core.settings import Settings


@dataclass(frozen=True)
class Context:
    runtime: Runtime
    statistics: Any = None  # of the method's `statistics_kind`, if it has one
    batch_size: int = 4
    seed: int = 0


class Step(NamedTuple):
    detections: Detections  # from before the update that this batch causes
    updated: bool
    # Scalars to plot over the stream. `non_finite` says that NaN or infinity arose, and was not learnt from.
    signals: Mapping[str, Tensor | float]


class Method(ABC):
    """Works on its own frozen copy of the detector. All that changes as it runs is in `state`."""

    settings_type: ClassVar[type[Settings]]
    statistics_kind: ClassVar[StatisticsKind | None] = None
    needs_losses: ClassVar[bool] = False  # or object features
    forward_passes: ClassVar[int] = 1  # per batch

    def __init__(self, detector: Detector, settings: Any, context: Context) -> None:
        if reason := self.refusal(parts_of(detector), settings):
            raise InputError(f"{type(self).__name__} cannot adapt this detector: {reason}")
        self.settings = settings
        self.runtime, self.batch_size = context.runtime, context.batch_size
        self.detector = frozen_copy(
            detector, context.runtime, backbone_as_trained=self.reads_backbone_layers()
        )
        self._graphs = Graphs(context.runtime.device, allowed=not detector.waits_for_device)
        self._has_warmed_up = False
        self._probed: list[Tensor] | None = None  # while graphs are checked
        self._looks: list[CheckedCompile[..., Any]] = []
        self.state = self.build_state(context)
        self._initial_state = self.state_dict()
        self._predict = self.accelerated(self._plain_predict, lambda found: found.scores[:, :10])

    @classmethod
    def needed_part(cls, settings: Any) -> Part | None:
        return None

    @classmethod
    def refusal(cls, parts: Collection[Part], settings: Any) -> str | None:
        """Why it cannot adapt a detector with these parts. Running anyway would pass for Direct-Test."""
        if cls.needs_losses and Part.LOSSES not in parts:
            return f"it works on {Part.LOSSES}, and this model shows none; use `equalise`"
        part = cls.needed_part(settings)
        return f"it works on {part}, and the backbone has none" if part and part not in parts else None

    def reads_backbone_layers(self) -> bool:
        """Whether it reads or changes the backbone's own layers, which then are not folded or rounded."""
        return False

    @property
    def trained_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.state.parameters() if parameter.requires_grad)

    @property
    def is_compiled(self) -> bool:
        return all(look.is_compiled for look in self._looks)

    @property
    def execution(self) -> str:
        used = {"compiled": self.is_compiled, "CUDA graphs": self._graphs.is_enabled}
        return ", ".join(name for name in used if used[name]) or "eager"

    def accelerated[Seen](
        self,
        look: Callable[[Images], Seen],
        probe: Callable[[Seen], Tensor],
        learn: Callable[[Seen], Any] = lambda seen: None,
        parameters: Sequence[Tensor] = (),
    ) -> Callable[[Images], tuple[Seen, Callable[[], Any]]]:
        """Compiled as by `CheckedCompile` and replayed as by `Graphs.run`, where the runtime does that."""
        compiles = self.runtime.compiles and not self.detector.waits_for_device
        self._looks.append(checked := CheckedCompile(look, probe, parameters, enabled=compiles))

        def run(images: Images) -> tuple[Seen, Callable[[], Any]]:
            seen, learning = self._graphs.run(images, checked, learn)
            if self._probed is not None:
                self._probed.append(probe(seen).detach().float().flatten())
            return seen, learning

        return run

    def build_state(self, context: Context) -> nn.Module:
        return nn.Module()

    @abstractmethod
    def step(self, images: Images) -> Step:
        """Predict on one batch, then perhaps learn from it."""

    @torch.no_grad()
    def predict(self, images: Images) -> Detections:
        """Detections with the present state, which does not change."""
        return self._predict(images)[0]

    def warm_up(self, images: Images) -> None:
        """Run every path once on this shape, and undo it. The first graphs are compared with eager runs."""
        before = self.state_dict()
        eager = self._outcome(images, before) if self._graphs.is_enabled and not self._has_warmed_up else None
        with self._graphs.recording():
            self.exercise(images)
        self.load_state_dict(before)
        if eager and self._graphs.is_enabled and not agree(self._outcome(images, before), eager):
            self._graphs.give_up("their results differ from the eager step's")
        self._has_warmed_up = True

    def _outcome(self, images: Images, before: Mapping[str, Tensor]) -> list[Tensor]:
        """What every path sees, and how the state changes. That is undone."""
        probed: list[Tensor] = []
        self._probed = probed
        self.exercise(images)
        changes = [
            (each.double() - before[name].double()).flatten() for name, each in self.state_dict().items()
        ]
        self._probed = None
        self.load_state_dict(before)
        return [torch.cat(probed), torch.cat([torch.zeros(1), *changes])]

    def exercise(self, images: Images) -> None:
        self.step(images)

    def state_dict(self) -> dict[str, Tensor]:
        """A copy on the host, ready for safetensors."""
        return {
            name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in self.state.state_dict().items()
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """In place, so that compiled code stays valid."""
        self.state.load_state_dict(state)

    def reset(self) -> None:
        self.load_state_dict(self._initial_state)

    def _plain_predict(self, images: Images) -> Detections:
        return unpadded(self._detect, self.runtime, images)

    def _detect(self, images: Images) -> Detections:
        """In one pass, for methods that measure the whole batch inside the backbone."""
        with self.runtime.autocast():
            regions = self.detector(images).regions
        return self.detector.detect(images, regions)
