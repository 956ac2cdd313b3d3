"""Mean-Teacher, as the paper adapts TeST (Sinha et al., arXiv 2209.11459). Only the backbone learns.

The teacher's detections are the output, and the labels of a student that sees the images augmented.
"""

import copy

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from ctaod_core.adaptation.augmentation import strongly_augmented
from ctaod_core.adaptation.method import Context, Method, Step
from ctaod_core.adaptation.methods import METHODS
from ctaod_core.adaptation.optimizer import ClippedSgd, OptimizerSettings
from ctaod_core.adaptation.trainable import unfrozen
from ctaod_core.compilation import CheckedCompile
from ctaod_core.data.records import Detections, Images, Targets
from ctaod_core.hashing import derive_seed

_MOST_LABELS = 300  # of an image; a GPU compares every slot with every anchor


class MeanTeacherSettings(OptimizerSettings):
    lr: PositiveFloat = 1e-5
    teacher_decay: float = Field(0.999, ge=0, le=1)
    label_threshold: float = Field(0.5, ge=0, lt=1)


@METHODS.register("mean-teacher")
class MeanTeacher(Method):
    settings_type = MeanTeacherSettings
    needs_losses = True
    forward_passes = 2

    def reads_backbone_layers(self) -> bool:
        return True

    def build_state(self, context: Context) -> nn.Module:
        self.student = copy.deepcopy(self.detector)
        self._trained: list[Tensor] = list(trained := unfrozen(self.student.backbone))
        self._teacher: list[Tensor] = list(self.detector.backbone.parameters())
        self.optimizer = ClippedSgd(trained.parameters(), self.settings, context.batch_size)
        self._loss = CheckedCompile(
            self._plain_loss, lambda loss: loss, self._trained, enabled=context.runtime.compiles
        )
        state = nn.ModuleDict(
            {"student": trained, "teacher": self.detector.backbone, "optimizer": self.optimizer}
        )
        state.register_buffer("next_seed", seed := torch.tensor(derive_seed(context.seed)))
        self._next_seed = seed
        return state

    @torch.enable_grad()
    def step(self, images: Images) -> Step:
        found, seed = self.predict(images), int(self._next_seed)
        best = Detections._make(field[:, :_MOST_LABELS] for field in found)
        confident = best.valid & (best.scores > self.settings.label_threshold)
        xyxy = torch.where(confident[..., None], best.xyxy, 0)
        seeds = seed + 2 * torch.arange(len(xyxy), device=xyxy.device)
        labels = Targets(xyxy, xyxy, best.labels, torch.zeros_like(confident), confident, seeds)
        loss = self._loss(strongly_augmented(images, seed), labels)
        finite = self.optimizer.step(loss)
        with torch.no_grad():
            torch._foreach_lerp_(self._teacher, self._trained, 1 - self.settings.teacher_decay)
        self._next_seed.fill_(derive_seed(seed))
        return Step(
            found, True, {"student_loss": loss.detach(), "labels": confident.sum(), "non_finite": ~finite}
        )

    def _plain_loss(self, images: Images, labels: Targets) -> Tensor:
        with self.runtime.autocast():
            return torch.stack(list(self.student(images, labels).mean_losses().values())).sum()
