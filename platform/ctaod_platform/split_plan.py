"""Expanding a study on splits into stages. A trial is one trained model, scored on one split."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ctaod_core.adaptation.methods.direct import DirectSettings
from ctaod_core.data.dataset import Dataset
from ctaod_core.errors import InputError
from ctaod_core.runtime import DeviceName
from ctaod_core.settings import parse_settings
from ctaod_platform.spaces import Point
from ctaod_platform.specs import DatasetSpec, Recipe, TrainingDatasetSpec
from ctaod_platform.split_specs import SplitSpec
from ctaod_platform.split_study_specs import RowSpec, SplitStudySpec
from ctaod_platform.stages import stage_key
from ctaod_platform.stages.split_trials import SplitTrial
from ctaod_platform.stages.streams import frames_of, plan_stream
from ctaod_platform.staging import Stages
from ctaod_platform.store import Store
from ctaod_platform.study_specs import DomainSpec, StreamSpec

_MAX_HELD_OUT = 500  # images of each source


class _Data(NamedTuple):
    trained_on: tuple[TrainingDatasetSpec, ...]
    judges: tuple[DatasetSpec, ...]  # of the checkpoints


class SplitPlan(Stages):
    """Each split is a stream of its targets, and then of its held-out data."""

    spec: SplitStudySpec

    def __init__(self, spec: SplitStudySpec, store: Store, device: DeviceName) -> None:
        super().__init__(spec, store, device)
        self.seeds = sorted(set(spec.seeds))
        self._data: dict[str, _Data] = {}
        self.datasets.require(
            dataset
            for split in spec.splits
            for dataset in (*split.sources, *self._datasets_of((*split.targets, *split.held_out)))
        )
        for split in spec.splits:
            self._add(split)

    def describe(self, stream: str) -> dict[str, Any]:
        split = next(split for split in self.spec.splits if split.name == stream)
        sources = (self.datasets.selected(source, "train").name for source in split.sources)
        return {**super().describe(stream), "sources": ",".join(sources)}

    def recipe(self, split: SplitSpec, row: RowSpec, point: Point, seed: int) -> Recipe:
        trained_on, judges = self._data[split.name]
        parts = self.spec.recipe_parts(row, point, seed, split.clip_boxes)
        return Recipe(classes=split.classes, datasets=trained_on, held_out=judges, **parts)

    def trials(self, split: SplitSpec, row: RowSpec, point: Point) -> list[SplitTrial]:
        """One for each seed."""
        trials, scoring = [], (len(split.targets), split.miss_rate_label, split.miss_rate.plain())
        for seed in self.seeds:
            recipe = self.recipe(split, row, point, seed)
            model = self.trained_model(recipe)
            run = self.spec.run.model_copy(
                update={
                    "short_side": self.spec.run.short_side or model.short_side,
                    "long_side": self.spec.run.long_side or recipe.training.long_side,
                }
            )
            settings = recipe.model.plain() | recipe.training.plain()
            for own in recipe.objectives.values():
                settings |= own.plain()
            inputs = model.key, self.streams[split.name].key, scoring, run.plain(), *self.trial_conditions
            trials.append(
                SplitTrial(
                    id=stage_key("trial", *inputs),
                    method="direct",
                    settings=DirectSettings(),
                    run=run,
                    seed=seed,
                    stream=split.name,
                    model=model,
                    statistics=None,
                    device=self.device,
                    resources=self.spec.resources,
                    varied={name: settings[name] for name in point},
                    split=split,
                    row=row.name,
                    recipe={"objectives": "+".join(recipe.objectives) or "plain", **settings},
                )
            )
        return trials

    def _datasets_of(self, domains: Sequence[DomainSpec]) -> list[DatasetSpec]:
        return StreamSpec(name="domains", domains=tuple(domains)).datasets(self.datasets.resolve)

    def _add(self, split: SplitSpec) -> None:
        trained_on, held_out = list(split.sources), list(split.held_out)
        for number, source in enumerate(() if split.held_out else split.sources):
            trained_on[number], rest = self._divided(source)
            held_out.append(DomainSpec(name=f"held-out-{number + 1}", dataset=rest))
        corrupted = [
            domain.model_copy(update={"name": f"{domain.name}-{corruption}", "corruption": corruption})
            for domain in held_out
            for corruption in self.spec.held_out_corruptions
            if not domain.corruption
        ]
        domains = {"name": split.name, "domains": (*split.targets, *held_out, *corrupted)}
        spec = parse_settings(StreamSpec, domains, f"split '{split.name}'")
        stream, shards = plan_stream(spec, self.datasets, split.classes)
        for domain in stream.domains:
            if not domain.dataset.labelled:
                raise InputError(f"split '{split.name}': {domain.dataset.name} has no labels to score")
        targets = [domain.dataset for domain in stream.domains[: len(split.targets)]]
        choosing = [domain.dataset for domain in stream.domains[len(split.targets) :][: len(held_out)]]
        sources = [self.datasets.for_training(source, split.classes)[0] for source in trained_on]
        _require_apart(split, "source", sources, "target", targets)
        _require_apart(split, "held-out data", choosing, "target", targets)
        for number, dataset in enumerate(choosing):
            # A duplicate within one dataset is no reason to refuse its own last images.
            others = [source for own, source in enumerate(sources) if split.held_out or own != number]
            _require_apart(split, "source", others, "held-out data", [dataset])
        self.streams[split.name] = stream
        self.shards |= {shard.name: shard for shard in shards}
        judges = self._datasets_of(split.targets if self.spec.validation == "oracle" else held_out)
        self._data[split.name] = _Data(tuple(trained_on), tuple(judges))

    def _divided(self, source: TrainingDatasetSpec) -> tuple[TrainingDatasetSpec, DatasetSpec]:
        """The last images are held out, not random ones: neighbouring frames of a video are near copies."""
        dataset = self.datasets.selected(source, "train")
        if len(dataset) < 2:
            raise InputError(f"{dataset.name}: a source needs two images or more, since some are held out")
        held = min(max(round(self.spec.held_out_share * len(dataset)), 1), _MAX_HELD_OUT)
        kept = len(dataset) - held
        rest = source.model_dump(exclude={"repeat"})
        rest |= {"split": source.split or "train", "skip": source.skip + kept, "limit": held}
        return source.model_copy(update={"limit": kept}), DatasetSpec(**rest)


def _require_apart(
    split: SplitSpec, role: str, datasets: Sequence[Dataset], other_role: str, others: Sequence[Dataset]
) -> None:
    """By the images' bytes, and by their annotations, which other renderings of a frame share."""
    for dataset in datasets:
        digests, frames = set(dataset.table["digest"].to_pylist()), frames_of(dataset)
        for other in others:
            same_bytes = digests.intersection(other.table["digest"].to_pylist())
            if shared := max(len(same_bytes), len(frames & frames_of(other))):
                raise InputError(
                    f"split '{split.name}': the {role} {dataset.name} and the {other_role} {other.name} "
                    f"share {shared} image(s); separate them with `split`, `skip` or `limit`"
                )
