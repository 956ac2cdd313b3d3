"""Where a study chooses its settings, so that it does not choose on what it reports."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ctaod_core.data.corruptions import VALIDATION_CORRUPTIONS
from ctaod_platform.plan import Plan
from ctaod_platform.search import Search
from ctaod_platform.specs import DatasetSpec
from ctaod_platform.stages.streams import is_clean
from ctaod_platform.stages.trials import Trial, running_scores
from ctaod_platform.study_specs import SelectingSpec, StreamSpec

_MAX_SPARE_IMAGES = 1000


class Selection:
    def __init__(self, spec: SelectingSpec, plan: Plan, *, has_choice: bool) -> None:
        """Adds the validation streams to `plan`, if there is anything to choose."""
        self._margin, self._plan = spec.prune, plan
        self.seeds = sorted(set(spec.seeds))
        self.reported = list(plan.streams)
        if has_choice and spec.validation != "oracle":
            plan.add_streams(
                list(_spare_streams(spec, plan)) if spec.validation == "spare" else spec.validation
            )
        plan.require_labels()
        self.validation = [name for name in plan.streams if name not in self.reported]
        self.choosing = self.validation or self.reported
        self.rule = self._rule() if has_choice else "fixed"

    def _rule(self) -> str:
        """From the images themselves, so that naming a reported stream for validation does not hide it."""
        if not self.validation:
            return "oracle"
        chosen_on, reported = (
            [self._plan.streams[name].corruptions_by_image for name in names]
            for names in (self.validation, self.reported)
        )
        shared = [
            ours[key] & theirs[key]
            for ours in chosen_on
            for theirs in reported
            for key in ours.keys() & theirs.keys()
        ]
        frames = [
            {frame for name in names for frame in self._plan.streams[name].frames}
            for names in (self.validation, self.reported)
        ]
        same_frames = frames[0] & frames[1]
        return "oracle" if any(shared) else "other-corruptions" if shared or same_frames else "validation"

    def judges(self, stream: str) -> list[str]:
        """The streams that choose for this one: those with its detector, if there are any."""
        setups = self._plan.setups
        own = [name for name in self.choosing if setups[name].model.key == setups[stream].model.key]
        return own or self.choosing

    def rounds_before_pruning(self, baselines: Sequence[Trial]) -> list[Sequence[Trial]]:
        return [] if self._margin is None else [[each for each in baselines if each.stream in self.choosing]]

    def prunable(
        self, trials: Iterable[Trial], baselines: Sequence[Trial], search: Search
    ) -> Iterator[Trial]:
        """Each trial with the scores that it must keep up with. The rule does not depend on timing."""
        for trial in trials:
            results = [
                search.results.get(each.id, {})
                for each in baselines
                if (each.stream, each.seed) == (trial.stream, trial.seed) and self._margin is not None
            ]
            curves = [running_scores(result["domains"]) for result in results if "domains" in result]
            floor = [max(scores) - (self._margin or 0) for scores in zip(*curves, strict=True)]
            yield replace(trial, floor=tuple(floor[:-1]))


def _spare_streams(spec: SelectingSpec, plan: Plan) -> Iterator[StreamSpec]:
    """For each detector, the four spare corruptions of its streams' clean images."""
    groups: dict[str, list[StreamSpec]] = {}
    for stream in spec.streams:
        groups.setdefault(plan.setups[stream.name].model.key, []).append(stream)
    for streams in groups.values():
        options = [
            (stream, domain, dataset)
            for stream in streams
            for domain, dataset in zip(stream.domains, stream.datasets(plan.datasets.resolve), strict=True)
        ]
        stream, _, dataset = next((each for each in options if is_clean(each[1])), options[-1])
        yield StreamSpec.model_validate(
            {
                **{
                    name: getattr(stream, name)
                    for name in ("severity", "seed", "metric", "detector", "source", "run")
                },
                "name": f"validation-{stream.name}"[:80],
                "dataset": _other_images(dataset, plan),
                "domains": VALIDATION_CORRUPTIONS,
            }
        )


def _other_images(spec: DatasetSpec, plan: Plan) -> DatasetSpec:
    """Where there are any: other streets, or the images after a `limit`."""
    changes: dict[str, object] = {"limit": min(spec.limit or _MAX_SPARE_IMAGES, _MAX_SPARE_IMAGES)}
    if spec.scenes:
        changes["scenes"] = spec.scenes.model_copy(update={"split": "tuning"})
    elif spec.limit:
        left = len(plan.datasets.selected(spec.model_copy(update={"limit": None}), "val")) - spec.limit
        changes["skip"] = spec.skip + spec.limit * (left >= min(spec.limit, _MAX_SPARE_IMAGES) / 2)
    return spec.model_copy(update=changes)
