"""A trial: one method with one setting, over one stream."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ctaod_core.data.dataset import Dataset
from ctaod_core.metrics.predictions import Predictions
from ctaod_core.runtime import DeviceName
from ctaod_core.settings import Settings
from ctaod_platform.specs import Resources, RunSettings
from ctaod_platform.stages.models import SourceModel
from ctaod_platform.stages.stream_metrics import over_domains
from ctaod_platform.stages.streams import Domain, Stream
from ctaod_platform.stages.trial_files import Result, pruned_file, result_file
from ctaod_platform.store import Store, if_stored


class MethodCost(NamedTuple):
    forward_passes: int  # per batch
    trained_parameters: int
    backbone_parameters: int


@dataclass(frozen=True)
class Trial:
    id: str
    method: str
    settings: Settings
    run: RunSettings
    seed: int
    stream: str
    model: SourceModel
    statistics: str | None  # in the store
    device: DeviceName
    resources: Resources
    family: str | None = None  # the same for trials that differ only in tau1 and tau2
    varied: dict[str, Any] = field(default_factory=dict)
    floor: tuple[float, ...] = ()  # it is pruned if, after a domain, its mean mAP so far is under this

    def params(self) -> dict[str, Any]:
        about = {
            "method": self.method,
            "stream": self.stream,
            "detector": self.model.name,
            "device": self.device,
        }
        return {**about, "seed": self.seed, **self.run.plain(), **self.settings.plain()}

    def reported(self, stream: Stream) -> Sequence[Domain]:
        """The domains, from the first on, that its `mAP` is over."""
        return stream.domains

    def further_scores(self, dataset: Dataset, predictions: Predictions) -> dict[str, Any]:
        return {}

    def details(self, store: Store) -> dict[str, Any]:
        """Further entries of its result."""
        return {}

    def metrics(
        self, domains: Sequence[Mapping[str, Any]], stream: Stream, store: Store, cost: MethodCost
    ) -> dict[str, Any]:
        metrics = over_domains(domains, stream.domains)
        second_passes = sum(domain.get("second_passes", 0) for domain in domains)
        return metrics | {
            "forward_passes": cost.forward_passes * metrics["forward_steps"] + second_passes,
            "trained_parameters": cost.trained_parameters,
            "trained_share": cost.trained_parameters / cost.backbone_parameters,
        }


def stored_result(store: Store, trial: Trial) -> Result | None:
    """A pruned result stands only while the trial would be pruned again."""
    if result := if_stored(store.read_json, result_file(trial.id)):
        return result
    result = if_stored(store.read_json, pruned_file(trial.id)) if trial.floor else None
    reason = result and reason_to_prune(result["domains"], trial.floor)
    return {**result, "pruned": reason} if result and reason else None


def running_scores(domains: Sequence[Mapping[str, Any]]) -> list[float]:
    """After each domain, the mean mAP of the labelled ones so far."""
    scores = np.array([domain["mAP"] for domain in domains], float)
    return list(np.nancumsum(scores) / np.maximum(np.isfinite(scores).cumsum(), 1))


def reason_to_prune(domains: Sequence[Mapping[str, Any]], floor: Sequence[float]) -> str | None:
    for domain, score, least in zip(domains, running_scores(domains), floor, strict=False):
        if score < least:
            return (
                f"pruned after {domain['name']}, at a mean mAP of {100 * score:.1f}, under {100 * least:.1f}"
            )
    return None
