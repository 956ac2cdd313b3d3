"""The stages that a study needs before its trials can run, and which of them the store lacks."""

from collections.abc import Container
from typing import Any

from ctaod_core.runtime import DeviceName
from ctaod_platform.specs import DatasetSpec, JobSpec, Recipe
from ctaod_platform.stages.datasets import Datasets
from ctaod_platform.stages.models import SourceModel, Training, plan_training
from ctaod_platform.stages.shards import Shard
from ctaod_platform.stages.statistics import Statistics
from ctaod_platform.stages.streams import Stream
from ctaod_platform.store import Store


class Stages:
    def __init__(self, spec: JobSpec, store: Store, device: DeviceName) -> None:
        self.spec, self.store, self.device = spec, store, device
        self.datasets = Datasets(store, spec.data_root)
        self.streams: dict[str, Stream] = {}
        self.shards: dict[str, Shard] = {}
        # These two grow as trials are made.
        self.trainings: dict[str, Training] = {}
        self.statistics: dict[str, Statistics] = {}
        self._checked: dict[str, Training] = {}

    @property
    def synthetic(self) -> bool:
        return any(stream.synthetic for stream in self.streams.values())

    @property
    def trial_conditions(self) -> tuple[DeviceName, dict[str, Any]]:
        """Part of a trial's identity: FPS and memory are results too, and these decide them."""
        resources = self.spec.resources
        gpus = min(1, resources.gpus_per_trial)  # a written 1.0 must hash as the default 1 does
        return self.device, resources.model_dump(include={"compile", "cpus_per_trial"}) | {
            "gpus_per_trial": gpus
        }

    def describe(self, stream: str) -> dict[str, Any]:
        return {"name": stream, **self.streams[stream].description()}

    def sources_of(self, stream: str) -> tuple[DatasetSpec, ...]:
        """Of its trials' source statistics."""
        return ()

    def checked_training(self, recipe: Recipe) -> Training:
        if (text := recipe.model_dump_json()) not in self._checked:
            self._checked[text] = plan_training(recipe, self.datasets)
        return self._checked[text]

    def trained_model(self, recipe: Recipe) -> SourceModel:
        """Adds its training to the stages."""
        training = self.checked_training(recipe)
        return self.trainings.setdefault(training.model.key, training).model

    def local_paths(self) -> set[str]:
        """Some of the files that every node must see as the driver does."""
        return self.datasets.local_paths

    def forget_statistics_of(self, models: Container[str]) -> None:
        """Of models that are about to be trained: any that exist are of weights that were deleted."""
        for stage in self.statistics.values():
            if stage.model.key in models and not stage.model.is_in(self.store):
                self.store.delete(stage.name)

    def missing_shards(self) -> list[Shard]:
        return [shard for shard in self.shards.values() if not self.store.exists(shard.name)]

    def missing_trainings(self) -> list[Training]:
        return [each for each in self.trainings.values() if not self.store.exists(each.model.file)]

    def missing_statistics(self) -> list[Statistics]:
        return [stage for stage in self.statistics.values() if not self.store.exists(stage.name)]
