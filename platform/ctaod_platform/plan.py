"""Expanding a study into stages. All input is checked here, before anything long starts."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ctaod_core.adaptation.methods import METHODS
from ctaod_core.adaptation.schedules import SkipSettings
from ctaod_core.adaptation.statistics import SampleSettings, source_sample
from ctaod_core.data.dataset import Dataset, concatenate
from ctaod_core.data.indexing import dataset_key, files_key
from ctaod_core.errors import InputError
from ctaod_core.runtime import DeviceName
from ctaod_core.settings import Settings, parse_settings
from ctaod_platform.console import note
from ctaod_platform.specs import DatasetSpec, Recipe, RunSettings, WeightsSpec
from ctaod_platform.stages import stage_key
from ctaod_platform.stages.models import SourceModel, plan_given_model
from ctaod_platform.stages.statistics import Statistics
from ctaod_platform.stages.streams import Stream, plan_stream
from ctaod_platform.stages.trials import Trial
from ctaod_platform.staging import Stages
from ctaod_platform.store import Store
from ctaod_platform.study_specs import StreamSpec, StudySpec


def split_settings(
    method: str, base: RunSettings, values: Mapping[str, Any], origin: str
) -> tuple[Settings, RunSettings]:
    """The method's and the run's settings among `values`. Those of other methods are passed over."""
    kind = METHODS[method].settings_type
    run = parse_settings(RunSettings, base.plain() | RunSettings.known(values), origin)
    return parse_settings(kind, kind.known(values), origin), run


class Setup(NamedTuple):
    """What runs on a stream."""

    model: SourceModel
    sources: tuple[DatasetSpec, ...]  # for the source statistics
    run: RunSettings


class Plan(Stages):
    spec: StudySpec

    def __init__(self, spec: StudySpec, store: Store, device: DeviceName) -> None:
        super().__init__(spec, store, device)
        self.datasets.require(spec.all_datasets(self.datasets.resolve))
        self.setups: dict[str, Setup] = {}
        self._given: dict[WeightsSpec, SourceModel] = {}
        self._samples: dict[object, tuple[Dataset, str]] = {}
        self.add_streams(spec.streams)

    def add_streams(self, specs: Sequence[StreamSpec]) -> None:
        # The cheapest checks first: loading a detector can mean a download.
        targets = {
            each.model_dump_json(): each for spec in specs for each in spec.datasets(self.datasets.resolve)
        }
        for target in targets.values():
            if target.path:
                files_key(self.datasets.selected(target, "val"))
        for source in (source for spec in specs for source in self.spec.sources_of(spec) if source.path):
            self.datasets.selected(source, "train")
        for spec in specs:
            model = self._model(self.spec.detector_of(spec))
            run = self.spec.run_of(spec)
            run = run.model_copy(update={"short_side": run.short_side or model.short_side})
            setup = Setup(model, self.spec.sources_of(spec), run)
            stream, shards = plan_stream(spec, self.datasets, model.classes)
            for other in self.streams.values():
                if other.name == stream.name:
                    raise InputError(f"two streams are named '{stream.name}'; give each its own `name`")
                theirs = self.setups[other.name]
                if (other.key, theirs.model.key, theirs.run) == (stream.key, model.key, run):
                    raise InputError(
                        f"the streams '{other.name}' and '{stream.name}' have the same images and detector; "
                        "remove one or, if one is for validation, set `validation` to other streams or oracle"
                    )
            self.streams[stream.name], self.setups[stream.name] = stream, setup
            self.shards |= {shard.name: shard for shard in shards}
            if training := self.trainings.get(model.key):
                for dataset in (*training.datasets, *training.held_out):
                    _note_shared_images(dataset, "training or held-out", stream)

    def describe(self, stream: str) -> dict[str, Any]:
        return {**super().describe(stream), "backbone": self.setups[stream].model.backbone}

    def local_paths(self) -> set[str]:
        weights = {model.given.weights for model in self._given.values() if model.given}
        return super().local_paths() | {each for each in weights if Path(each).is_absolute()}

    def sources_of(self, stream: str) -> tuple[DatasetSpec, ...]:
        return self.setups[stream].sources

    def require_labels(self) -> None:
        """For studies that compare scores."""
        for stream in self.streams.values():
            if all(domain.dataset.objects.ignore.all() for domain in stream.domains):
                raise InputError(
                    f"stream '{stream.name}' has no labelled objects to score; `ctaod adapt` runs without"
                )

    def refusal(self, method: str, values: Mapping[str, Any], stream: str) -> str | None:
        """Why this method cannot adapt this stream's detector."""
        model, _, run = self.setups[stream]
        reason = METHODS[method].refusal(model.parts, split_settings(method, run, values, method)[0])
        return reason and f"{method} cannot adapt {model.name}: {reason}"

    def trials(
        self,
        method: str,
        values: Mapping[str, Any],
        varied: Sequence[str] = (),
        seeds: Sequence[int] = (0,),
        streams: Iterable[str] | None = None,
    ) -> list[Trial]:
        """One for each stream and seed. `varied` names the settings that the study changes."""
        trials = []
        for stream in self.streams if streams is None else streams:
            if reason := self.refusal(method, values, stream):
                raise InputError(reason)
            model = self.setups[stream].model
            settings, run = split_settings(method, self.setups[stream].run, values, method)
            run = run.model_copy(update={"short_side": run.short_side or model.short_side})
            statistics, plain = (
                self._statistics(method, settings, run, stream),
                run.plain() | settings.plain(),
            )
            # A preset is only a way to write settings, so it is no part of a trial's identity.
            identity = {name: value for name, value in plain.items() if name != "preset"}
            shared = {name: value for name, value in identity.items() if name not in ("tau1", "tau2")}
            # Handing a whole backbone to a trial that parts would show in the others' peak memory.
            can_share = isinstance(settings, SkipSettings) and plain["update"] != "backbone"
            inputs = model.key, self.streams[stream].key, statistics, method, *self.trial_conditions
            trials += [
                Trial(
                    id=stage_key("trial", *inputs, identity, seed),
                    method=method,
                    settings=settings,
                    run=run,
                    seed=seed,
                    stream=stream,
                    model=model,
                    statistics=statistics,
                    device=self.device,
                    resources=self.spec.resources,
                    family=stage_key("trial", *inputs, shared, seed) if can_share else None,
                    varied={name: plain[name] for name in varied if name in plain},
                )
                for seed in seeds
            ]
        return trials

    def _model(self, spec: Recipe | WeightsSpec) -> SourceModel:
        if isinstance(spec, Recipe):
            return self.trained_model(spec)
        if spec not in self._given:
            self._given[spec] = plan_given_model(spec)
        return self._given[spec]

    def _statistics(self, method: str, settings: Settings, run: RunSettings, stream: str) -> str | None:
        if (kind := METHODS[method].statistics_kind) is None:
            return None
        model, own = (
            self.setups[stream].model,
            kind.settings_type(**kind.settings_type.known(settings.plain())),
        )
        sample, sample_key = self._sample(own, stream, kind.needs_labels)
        deciding = own.model_dump(exclude=set(SampleSettings.model_fields))  # the sample stands for the rest
        key = stage_key(
            "statistics", model.key, sample_key, type(own).__name__, deciding, run.plain(), self.device
        )
        name = f"statistics/{key}.safetensors"
        self.statistics.setdefault(name, Statistics(name, model, sample, kind, own, run, self.device))
        return name

    def _sample(self, settings: SampleSettings, stream: str, labelled: bool) -> tuple[Dataset, str]:
        model, sources, _ = self.setups[stream]
        if not sources:
            raise InputError(
                "adapting needs source images for its statistics; name their dataset as `source`"
            )
        if (
            selection := (stream, settings.source_images, settings.source_order, labelled)
        ) not in self._samples:
            source = concatenate(
                [
                    self.datasets.with_objects(spec, model.classes)
                    if labelled
                    else self.datasets.selected(spec, "train")
                    for spec in sources
                ]
            )
            sample = self.datasets.indexed(source_sample(source, settings))
            self._samples[selection] = sample, dataset_key(sample)
            _note_shared_images(sample, "source", self.streams[stream])
        return self._samples[selection]


def study_key(job: str, plan: Plan, *settings: Any) -> str:
    streams = {
        name: (plan.streams[name].key, setup.model.key, setup.run.plain())
        for name, setup in plan.setups.items()
    }
    return stage_key("study", job, plan.spec.name, streams, sorted(plan.statistics), plan.device, *settings)


def _note_shared_images(dataset: Dataset, role: str, stream: Stream) -> None:
    if shared := len(set(stream.corruptions_by_image).intersection(dataset.table["digest"].to_pylist())):
        note(f"{dataset.name}: {shared} {role} images are in '{stream.name}' too, which flatters its scores")
