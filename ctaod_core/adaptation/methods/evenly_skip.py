"""`align`, updating on every n-th batch: the paper's Evenly-Skip."""

from pydantic import PositiveInt

from ctaod_core.adaptation.methods import METHODS
from ctaod_core.adaptation.methods.align import Align, AlignSettings
from ctaod_core.adaptation.schedules import PauseSettings, Schedule
from ctaod_core.adaptation.statistics import SourceStatistics


class EvenlySkipSettings(PauseSettings, AlignSettings):
    every: PositiveInt = 10


@METHODS.register("evenly-skip")
class EvenlySkip(Align):
    settings_type = EvenlySkipSettings

    def build_schedule(self, statistics: SourceStatistics) -> Schedule:
        return Schedule(self.settings.every)
