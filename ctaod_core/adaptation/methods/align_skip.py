"""`align`, updating only on demand: the paper's Ours-Skip."""

from ctaod_core.adaptation.gap import in_domain_gap
from ctaod_core.adaptation.methods import METHODS
from ctaod_core.adaptation.methods.align import Align, AlignSettings
from ctaod_core.adaptation.schedules import OnDemand, Schedule, SkipSettings
from ctaod_core.adaptation.statistics import SourceStatistics


class AlignSkipSettings(SkipSettings, AlignSettings):
    pass


@METHODS.register("align-skip")
class AlignSkip(Align):
    settings_type = AlignSkipSettings

    def build_schedule(self, statistics: SourceStatistics) -> Schedule:
        gap = in_domain_gap(statistics.image_features, self.settings.gap, self.settings, self.batch_size)
        return OnDemand(self.settings, gap)
