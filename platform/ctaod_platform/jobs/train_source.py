"""Train one source model, then score it with Direct-Test on each stream."""

from typing import Any, Self

from pydantic import model_validator

from ctaod_core.runtime import DeviceName
from ctaod_platform.jobs import JOBS, StudyJob
from ctaod_platform.plan import Plan, study_key
from ctaod_platform.search import Search
from ctaod_platform.specs import Recipe
from ctaod_platform.store import Store
from ctaod_platform.study import Study
from ctaod_platform.study_specs import StudySpec
from ctaod_platform.synthetic import synthetic_study


class TrainSourceSpec(StudySpec):
    detector: Recipe

    @model_validator(mode="after")
    def _one_model(self) -> Self:
        if any(stream.detector for stream in self.streams):
            raise ValueError("train_source trains one `detector`, so its streams cannot name their own")
        return self


@JOBS.register("train_source")
class TrainSource(StudyJob):
    spec_type = TrainSourceSpec

    def default_config(self) -> dict[str, Any]:
        return synthetic_study("train-source-synthetic")

    def plan(self, spec: TrainSourceSpec, store: Store, device: DeviceName) -> Study:
        plan = Plan(spec, store, device)
        plan.require_labels()
        trials = plan.trials("direct", {})
        return Study(
            job="train_source",
            id=study_key("train_source", plan),
            plan=plan,
            search=Search(store, lambda search: [trials]),
            known_trials=trials,
            expected_streams=[trial.stream for trial in trials],
            conclude=lambda search: {"model": store.uri(next(iter(plan.trainings.values())).model.file)},
        )
