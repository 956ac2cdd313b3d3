"""Adaptors trained by feature alignment on every batch (Yoo et al., arXiv 2312.08875)."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from pydantic import model_validator
from torch import Tensor, nn

from ctaod_core.adaptation.alignment import AlignmentSettings, FeatureAlignment, Observation
from ctaod_core.adaptation.method import Context, Method, Step
from ctaod_core.adaptation.methods import METHODS
from ctaod_core.adaptation.optimizer import ClippedSgd, OptimizerSettings
from ctaod_core.adaptation.parts import Part
from ctaod_core.adaptation.presets import PRESETS, PresetName
from ctaod_core.adaptation.schedules import Decision, Schedule
from ctaod_core.adaptation.statistics import FEATURES, SourceSettings, SourceStatistics
from ctaod_core.adaptation.trainable import TrainableSettings, make_trainable
from ctaod_core.data.records import Detections, Images, Regions
from ctaod_core.detectors.unpadded import unpadded
from ctaod_core.errors import InputError
from ctaod_core.settings import Settings


class AlignSettings(OptimizerSettings, AlignmentSettings, SourceSettings, TrainableSettings):
    preset: PresetName = "default"

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        return {**cls.known(PRESETS.get(str(values.get("preset")), {})), **values}


class _Measured(NamedTuple):
    detections: Detections
    observation: Observation
    image_loss: Tensor
    finite: Tensor


@METHODS.register("align")
class Align(Method):
    """Subclasses change only the schedule."""

    settings_type: ClassVar[type[Settings]] = AlignSettings
    statistics_kind = FEATURES
    needs_losses = True

    @classmethod
    def needed_part(cls, settings: Any) -> Part | None:
        part: Part | None = settings.needed_part()
        return part

    def reads_backbone_layers(self) -> bool:
        return bool(self.settings.update != "adaptors")

    def build_schedule(self, statistics: SourceStatistics) -> Schedule:
        return Schedule(period=1)

    def build_state(self, context: Context) -> nn.Module:
        statistics = context.statistics
        if not isinstance(statistics, SourceStatistics):
            raise InputError("feature alignment needs source statistics; see collect_statistics")
        if len(statistics.class_counts) != len(self.detector.classes):
            raise InputError("these source statistics were collected with another detector")
        self.trained = make_trainable(self.detector.backbone, self.settings, context.seed)
        self.alignment = FeatureAlignment(statistics, self.settings).to(context.runtime.device)
        self.optimizer = ClippedSgd(self.trained.parameters(), self.settings, context.batch_size)
        self.schedule = self.build_schedule(statistics)
        self._tracks = getattr(self.settings, "while_skipping", "track") == "track"
        self._measure = self.accelerated(
            self._plain_measure,
            lambda measured: measured.observation.image_terms,
            self._learn,
            list(self.trained.parameters()),
        )
        parts = ("trained", "alignment", "optimizer", "schedule")
        return nn.ModuleDict({part: getattr(self, part) for part in parts})

    def step(self, images: Images) -> Step:
        may_update = self.schedule.may_update()
        if may_update or self._tracks:
            with torch.set_grad_enabled(may_update):
                (detections, observation, image_loss, finite), learn = self._measure(images)
                # Skipping is a host decision between the two pieces: a zeroed loss would save nothing.
                decision = self.schedule.decide(image_loss) if may_update else Decision(False, {})
                signals: dict[str, Tensor | float] = {"image_loss": image_loss.detach(), **decision.signals}
                if decision.update:
                    learnt, losses = learn()
                    finite, signals = finite & learnt, signals | losses
                else:
                    self.alignment.commit(observation)
                signals["non_finite"] = ~finite
            step = Step(detections, decision.update, signals)
        else:
            step = Step(self.predict(images), False, {})
        self.schedule.advance()
        return step

    @torch.enable_grad()
    def exercise(self, images: Images) -> None:
        self._measure(images)[1]()
        if self.schedule.skips_in_advance:
            with torch.no_grad():
                (self._measure if self._tracks else self.predict)(images)

    def _plain_measure(self, images: Images) -> _Measured:
        def look(group: Images) -> tuple[Detections, list[Tensor], Regions]:
            with self.runtime.autocast():
                maps, regions, *_ = self.detector(group)
            return self.detector.detect(group, regions), [each.pooled() for each in maps], regions

        detections, pooled, regions = unpadded(look, self.runtime, images)
        observation = self.alignment.observe(pooled, regions)
        finite = observation.image_terms.isfinite().all() & observation.class_means.isfinite().all()
        return _Measured(detections, observation, self.alignment.image_loss(observation), finite)

    def _learn(self, measured: _Measured) -> tuple[Tensor, dict[str, Tensor]]:
        """Whether the gradient was finite, and the losses besides the image loss."""
        _, observation, image_loss, _ = measured
        if not self.settings.object_loss:
            finite = self.optimizer.step(image_loss)
            self.alignment.commit(observation)
            return finite, {}
        object_terms = self.alignment.object_terms(observation)
        object_loss = self.alignment.object_loss(object_terms)
        finite = self.optimizer.step(image_loss + object_loss)
        self.alignment.commit(observation, object_terms)
        return finite, {"object_loss": object_loss.detach()}
