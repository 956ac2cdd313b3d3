"""Expanding a study into stages. All input is checked here, before anything long starts."""

from collections.abc import Mapping, Sequence
from typing import Any

from ctaod_core.adaptation.adaptors import NO_BLOCKS, AdaptorSettings
from ctaod_core.adaptation.methods import METHODS
from ctaod_core.adaptation.statistics import SourceSettings, source_sample
from ctaod_core.data.dataset import Dataset, concatenate
from ctaod_core.data.indexing import dataset_key, files_key
from ctaod_core.errors import InputError
from ctaod_core.runtime import DeviceName
from ctaod_core.settings import Settings, parse_settings
from ctaod_platform.console import note
from ctaod_platform.specs import DatasetSpec, Recipe, RunSettings, StudySpec
from ctaod_platform.stages import stage_key
from ctaod_platform.stages.datasets import Datasets
from ctaod_platform.stages.models import Training, plan_given_model, plan_training
from ctaod_platform.stages.shards import Shard
from ctaod_platform.stages.statistics import Statistics
from ctaod_platform.stages.streams import Stream, domain_datasets, plan_stream
from ctaod_platform.stages.trials import Trial
from ctaod_platform.store import Store


def split_settings(
    method: str, base: RunSettings, values: Mapping[str, Any], origin: str
) -> tuple[Settings, RunSettings]:
    """The method's and the run's settings among `values`. Those of other methods are passed over."""
    kind = METHODS[method].settings_type
    run = parse_settings(RunSettings, base.plain() | RunSettings.known(values), origin)
    return parse_settings(kind, kind.known(values), origin), run


class Plan:
    def __init__(
        self, spec: StudySpec, sources: Sequence[DatasetSpec], store: Store, device: DeviceName
    ) -> None:
        """`sources` give the source statistics; without any, a recipe's training datasets do."""
        self.spec, self.store, self.device = spec, store, device
        self.datasets = datasets = Datasets(store, spec.data_root)
        trained_on = spec.detector.datasets if isinstance(spec.detector, Recipe) else ()
        self._sources = tuple(sources) or trained_on
        targets = [dataset for stream in spec.streams for dataset in domain_datasets(stream)]
        datasets.require([*targets, *self._sources, *trained_on])
        # The cheapest checks first: loading a detector can mean a download.
        for target in {target.model_dump_json(): target for target in targets if target.path}.values():
            files_key(datasets.selected(target, "val"))
        for source in self._sources:
            if source.path:
                datasets.selected(source, "train")

        self.training: Training | None = None
        if isinstance(spec.detector, Recipe):
            self.training = plan_training(spec.detector, datasets)
            self.model = self.training.model
        else:
            self.model = plan_given_model(spec.detector)

        self.streams: dict[str, Stream] = {}
        self.shards: dict[str, Shard] = {}
        for stream_spec in spec.streams:
            stream, shards = plan_stream(stream_spec, datasets, self.model.classes)
            if twins := [other.name for other in self.streams.values() if other.key == stream.key]:
                raise InputError(f"the streams '{twins[0]}' and '{stream.name}' are the same; remove one")
            self.streams[stream.name] = stream
            self.shards |= {shard.name: shard for shard in shards}
        for dataset in self.training.datasets if self.training else ():
            self._note_shared_images(dataset, "training")
        self.statistics: dict[str, Statistics] = {}  # of the trials made so far
        self._samples: dict[tuple[int, str], tuple[Dataset, str]] = {}

    @property
    def synthetic(self) -> bool:
        return any(stream.synthetic for stream in self.streams.values())

    def require_labels(self) -> None:
        """For studies that compare scores."""
        for stream in self.streams.values():
            if all(domain.dataset.objects.ignore.all() for domain in stream.domains):
                raise InputError(
                    f"stream '{stream.name}' has no labelled objects to score; `ctaod adapt` runs without"
                )

    def trials(
        self, method: str, values: Mapping[str, Any], varied: Sequence[str] = (), seeds: Sequence[int] = (0,)
    ) -> list[Trial]:
        """One for each stream and seed. `varied` names the settings that the study changes."""
        settings, run = split_settings(method, self.spec.run, values, method)
        run = run.model_copy(update={"short_side": run.short_side or self.model.short_side})
        if isinstance(settings, AdaptorSettings) and not self.model.takes_adaptors:
            raise InputError(f"{self.model.name}: {NO_BLOCKS}")
        statistics = self._statistics(settings, run) if isinstance(settings, SourceSettings) else None
        plain = run.plain() | settings.plain()
        # A preset is only a way to write settings, so it is no part of a trial's identity.
        identity = {name: value for name, value in plain.items() if name != "preset"}
        # FPS and memory are results too, and these decide them.
        conditions = (
            self.device,
            self.spec.resources.model_dump(include={"compile", "cpus_per_trial", "gpus_per_trial"}),
        )
        return [
            Trial(
                id=stage_key(
                    "trial", self.model.key, stream.key, statistics, method, identity, seed, conditions
                ),
                method=method,
                settings=settings,
                run=run,
                seed=seed,
                stream=stream.name,
                model=self.model,
                statistics=statistics,
                device=self.device,
                compiles=self.spec.resources.compile,
                varied={name: plain[name] for name in varied if name in plain},
            )
            for stream in self.streams.values()
            for seed in seeds
        ]

    def missing_shards(self) -> list[Shard]:
        return [shard for shard in self.shards.values() if not self.store.exists(shard.name)]

    def missing_training(self) -> Training | None:
        return None if self.store.exists(self.model.file) else self.training

    def missing_statistics(self) -> list[Statistics]:
        return [stage for stage in self.statistics.values() if not self.store.exists(stage.name)]

    def _note_shared_images(self, dataset: Dataset, role: str) -> None:
        tested = {domain.dataset for stream in self.streams.values() for domain in stream.domains}
        digests = {digest for each in tested for digest in each.table["digest"].to_pylist()}
        if shared := len(digests.intersection(dataset.table["digest"].to_pylist())):
            note(f"{dataset.name}: {shared} {role} images are in a stream too, which flatters its scores")

    def _statistics(self, settings: SourceSettings, run: RunSettings) -> str:
        if not self._sources:
            raise InputError(
                "adapting needs source images for its statistics; name their dataset as `source`"
            )
        selection = settings.source_images, settings.source_order
        if selection not in self._samples:
            source = concatenate(
                [self.datasets.with_objects(spec, self.model.classes) for spec in self._sources]
            )
            sample = self.datasets.indexed(source_sample(source, settings))
            self._samples[selection] = sample, dataset_key(sample)
            self._note_shared_images(sample, "source")
        sample, sample_key = self._samples[selection]
        key = stage_key(
            "statistics", self.model.key, sample_key, settings.source_objects, run.plain(), self.device
        )
        name = f"statistics/{key}.safetensors"
        self.statistics.setdefault(name, Statistics(name, self.model, sample, settings, run, self.device))
        return name
