"""A planned study, and what running it would take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ctaod_dashboards.answers import SYNTHETIC_NOTE
from ctaod_dashboards.tables import table
from ctaod_platform.cluster.connection import Cluster
from ctaod_platform.search import Search
from ctaod_platform.stages.trial_files import result_file
from ctaod_platform.stages.trials import Trial
from ctaod_platform.staging import Stages

Summary = dict[str, Any]


@dataclass(frozen=True)
class Study:
    job: str
    id: str
    plan: Stages
    search: Search
    known_trials: list[Trial]  # those that depend on no result
    expected_streams: list[str]  # of each trial that it will run, if none is pruned
    conclude: Callable[[Search], Summary]  # the job's own part of the summary
    validation: Sequence[str] = ()
    selection: str = "fixed"
    kind: Literal["streams", "splits"] = "streams"

    @property
    def trial_count(self) -> int:
        return len(self.expected_streams)


def describe_study(study: Study, cluster: Cluster) -> tuple[Summary, str]:
    """What a run would do, as JSON and as text."""
    plan, store = study.plan, study.plan.store
    cached = {trial.id for trial in study.known_trials if store.exists(result_file(trial.id))}
    counts = {
        "corrupted shards": (len(plan.shards), len(plan.missing_shards())),
        "source models": (len(plan.trainings), len(plan.missing_trainings())),
        "source statistics": (len(plan.statistics), len(plan.missing_statistics())),
        "trials": (study.trial_count, study.trial_count - len(cached)),
    }
    (cpus, gpus, _), at_once = cluster.capacity.trial, cluster.capacity.concurrent_trials
    missing = [each.recipe.training.batch_size for each in plan.missing_trainings()]
    trainings = sorted({cluster.capacity.training(batch_size, len(missing)) for batch_size in missing})
    summary = {
        "name": plan.spec.name,
        "synthetic": plan.synthetic,
        "report": None,
        "stages": [
            {"stage": stage, "total": total, "to_build": left} for stage, (total, left) in counts.items()
        ],
        "resources": {
            "cpus_per_trial": cpus,
            "gpus_per_trial": gpus,
            "concurrent_trials": at_once,
            "training": [need._asdict() for need in trainings],
        },
        "trials": [
            {
                "id": trial.id,
                "params": trial.params(),
                "status": "cached" if trial.id in cached else "planned",
                "metrics": {},
            }
            for trial in study.known_trials
        ],
    }
    rows = [[stage, str(total), str(total - left), str(left)] for stage, (total, left) in counts.items()]
    lines = [
        f"{plan.spec.name} in {store.uri()}" + (f". {SYNTHETIC_NOTE}" if plan.synthetic else ""),
        table(["Stage", "Total", "Cached", "To build"], rows),
        f"A trial takes {cpus} CPU(s) and {gpus:g} GPU(s); up to {at_once} run at a time.",
        *(f"A training takes {need}." for need in trainings),
    ]
    return summary, "\n\n".join(lines) + "\n"
