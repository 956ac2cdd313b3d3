"""Source statistics, shared by all trials that would collect the same ones."""

from dataclasses import dataclass

from ctaod_core.adaptation.statistics import SampleSettings, StatisticsKind
from ctaod_core.data.dataset import Dataset
from ctaod_core.progress import Advance, no_progress
from ctaod_core.runtime import DeviceName, Runtime
from ctaod_platform.mirror import on_this_node
from ctaod_platform.specs import RunSettings
from ctaod_platform.stages.models import SourceModel
from ctaod_platform.store import Store


@dataclass(frozen=True)
class Statistics:
    name: str  # in the store
    model: SourceModel
    sample: Dataset
    kind: StatisticsKind
    settings: SampleSettings
    run: RunSettings
    device: DeviceName

    def build(self, store: Store, advance: Advance = no_progress) -> None:
        statistics = self.kind.collect(
            self.model.load(store),
            on_this_node(self.sample),
            self.settings,
            Runtime.select(self.device, self.run.precision),
            short_side=self.run.short_side,
            long_side=self.run.long_side,
            batch_size=self.run.batch_size,
            advance=advance,
        )
        store.write(self.name, statistics.to_bytes())
