"""Adapting the models that a study on splits has trained, to see whether the two gains add up."""

import re
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, model_validator

from ctaod_core.errors import InputError, unknown_name
from ctaod_core.settings import Settings
from ctaod_platform.gains import paired_gain
from ctaod_platform.jobs.benchmark_adaptation import BenchmarkAdaptation, BenchmarkSpec, MethodSpec
from ctaod_platform.spaces import Point
from ctaod_platform.specs import Name, OneOrMany, RunSettings, require_distinct
from ctaod_platform.split_comparison import SplitComparison
from ctaod_platform.split_specs import SplitSpec
from ctaod_platform.split_study_specs import RowSpec
from ctaod_platform.stages.trials import Trial
from ctaod_platform.study import Study, Summary
from ctaod_platform.study_specs import StreamSpec

_LONGEST_NAME = 60  # of a stream, which leaves room for its validation stream's


class ChainSpec(Settings):
    streams: tuple[StreamSpec, ...] = Field(min_length=1)
    methods: Annotated[tuple[MethodSpec, ...], Field(min_length=1), OneOrMany] = (MethodSpec(method="align"),)
    splits: Annotated[tuple[Name, ...], OneOrMany] = ()  # whose models are adapted; default: all
    run: RunSettings = RunSettings()

    @model_validator(mode="after")
    def _valid(self) -> Self:
        if any(stream.detector for stream in self.streams):
            raise ValueError("these streams run on the splits' models, so they cannot name a `detector`")
        require_distinct("streams", (stream.name for stream in self.streams))
        if any("direct" in (each.method, each.name) for each in self.methods):
            raise ValueError("leave `direct` out of the methods: each of them is compared with it")
        return self


class _Place(NamedTuple):
    split: str
    stream: str
    row: str


class Chain:
    """A benchmark of adaptation, with a copy of each stream for each split, row and seed."""

    def __init__(
        self,
        spec: ChainSpec,
        name: str,
        trained: SplitComparison,
        chosen: Callable[[SplitSpec, RowSpec], Point | None],
    ) -> None:
        plan, self._rows = trained.plan, [row.name for row in trained.rows]
        splits = {split.name: split for split in plan.spec.splits}
        for absent in set(spec.splits) - splits.keys():
            raise InputError(f"chain.splits: {unknown_name('split', absent, splits)}")
        self._copies: dict[_Place, list[str]] = {}  # each seed's stream
        streams: list[StreamSpec] = []
        for split in (splits[each] for each in dict.fromkeys(spec.splits or splits)):
            for row in trained.rows:
                if (point := chosen(split, row)) is None:
                    continue
                for stream in spec.streams:
                    own = self._copies[_Place(split.name, stream.name, row.name)] = []
                    for seed in plan.seeds:
                        label = re.sub(r"[^\w.-]", "-", f"{stream.name}.{split.name}.{row.name}.seed{seed}")
                        own.append(
                            label
                            if len(label) <= _LONGEST_NAME
                            else f"{label[:_LONGEST_NAME]}.{len(streams)}"
                        )
                        recipe = plan.recipe(split, row, point, seed)
                        streams.append(stream.model_copy(update={"name": own[-1], "detector": recipe}))
        shared = plan.spec.model_dump(include={"data_root", "resources"})
        self.study: Study | None = None
        if streams:
            benchmark = BenchmarkSpec(
                name=name, streams=tuple(streams), methods=spec.methods, run=spec.run, **shared
            )
            self.study = BenchmarkAdaptation().plan(benchmark, plan.store, plan.device)

    def gains(self, summary: Summary) -> Iterator[dict[str, Any]]:
        """For each row and method: what each gains alone, what both do, and the excess."""
        assert self.study is not None
        cells, study = {row["name"]: row["streams"] for row in summary["rows"]}, self.study

        def trials_of(place: _Place, method: str) -> list[Trial]:
            own = [cells[method].get(stream) for stream in self._copies.get(place, ())]
            return [study.search.trials[each] for cell in own for each in cell["trials"]] if all(own) else []

        for place in self._copies:
            baseline = place._replace(row=self._rows[0])
            for method in (name for name in cells if name != "direct" and place != baseline):
                corners = [trials_of(model, way) for way in ("direct", method) for model in (baseline, place)]
                if all(corners):
                    yield {**place._asdict(), "method": method, **_gains(study, *corners)}


def _gains(
    study: Study, neither: list[Trial], generalized: list[Trial], adapted: list[Trial], both: list[Trial]
) -> Summary:
    # This is the mean of two differences, and the excess is their sum.
    half = paired_gain(both + neither, generalized + adapted, study.plan)
    return {
        "mAP": fmean(study.search.results[trial.id]["metrics"]["mAP"] for trial in neither),
        "training": paired_gain(generalized, neither, study.plan),
        "adapting": paired_gain(adapted, neither, study.plan),
        "both": paired_gain(both, neither, study.plan),
        "excess": {name: 2 * value for name, value in half.items()},
    }
