"""DUA (Mirza et al., arXiv 2112.00463): the running statistics follow the stream, ever more slowly."""

from pydantic import Field

from ctaod_core.adaptation.methods import METHODS
from ctaod_core.adaptation.renormalisation import Renormalising
from ctaod_core.settings import Settings


class DuaSettings(Settings):
    initial_rate: float = Field(1e-3, ge=0, le=0.5)
    rate_decay: float = Field(0.94, gt=0, le=1)
    min_rate: float = Field(1e-4, ge=0, le=0.5)


@METHODS.register("dua")
class Dua(Renormalising):
    settings_type = DuaSettings
    remembers = True

    def share(self, images: int, batch: int) -> float:
        return float(self.settings.initial_rate * self.settings.rate_decay**batch + self.settings.min_rate)
