"""NORM (Schneider et al., arXiv 2006.16971): the source's statistics are a prior for each batch's own."""

from pydantic import Field

from ctaod_core.adaptation.methods import METHODS
from ctaod_core.adaptation.renormalisation import Renormalising
from ctaod_core.settings import Settings


class NormSettings(Settings):
    prior: float = Field(128, ge=0)  # the source's statistics count as this many images


@METHODS.register("norm")
class Norm(Renormalising):
    settings_type = NormSettings
    remembers = False

    def share(self, images: int, batch: int) -> float:
        return float(images / (self.settings.prior + images))
