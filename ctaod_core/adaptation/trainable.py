"""What to update: adaptors, the norms' scales and shifts, or the whole backbone (the paper's Table 3)."""

from typing import Literal

from torch import nn

from ctaod_core.adaptation.adaptors import AdaptorSettings, attach_adaptors
from ctaod_core.adaptation.parts import Part


class TrainableSettings(AdaptorSettings):
    update: Literal["adaptors", "norms", "backbone"] = "adaptors"

    def needed_part(self) -> Part | None:
        return {"adaptors": Part.BLOCKS, "norms": Part.NORMS}.get(self.update)


def unfrozen(*modules: nn.Module) -> nn.ParameterList:
    return nn.ParameterList(parameter.requires_grad_() for each in modules for parameter in each.parameters())


def make_trainable(backbone: nn.Module, settings: TrainableSettings, seed: int) -> nn.Module:
    """The module that holds just what is trained. `backbone` is changed in place."""
    if settings.update == "adaptors":
        return attach_adaptors(backbone, settings, seed)
    return unfrozen(*(Part.NORMS.within(backbone) if settings.update == "norms" else [backbone]))
