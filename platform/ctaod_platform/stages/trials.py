"""A trial: one method with one setting, over one stream."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch

from ctaod_core.adaptation.loop import DomainResult, run_stream
from ctaod_core.adaptation.method import Context
from ctaod_core.adaptation.methods import METHODS
from ctaod_core.data.dataset import Dataset
from ctaod_core.metrics.memory import PeakMemory
from ctaod_core.metrics.predictions import Predictions
from ctaod_core.progress import Advance, no_progress
from ctaod_core.runtime import DeviceName, Runtime
from ctaod_core.settings import Settings
from ctaod_platform.code_version import code_version
from ctaod_platform.specs import RunSettings
from ctaod_platform.stages.models import Curves, SourceModel
from ctaod_platform.stages.stream_metrics import over_domains, thinned_curves
from ctaod_platform.stages.streams import Domain, Stream
from ctaod_platform.store import Store

Result = dict[str, Any]  # `metrics`, `domains`, `run` and perhaps `pruned`; or `error`
_CORNERS = ("x1", "y1", "x2", "y2")


@dataclass(frozen=True)
class Trial:
    owns_model: ClassVar[bool] = False  # then the training curves are its own, and not the study's

    id: str
    method: str
    settings: Settings
    run: RunSettings
    seed: int
    stream: str
    model: SourceModel
    statistics: str | None  # in the store
    device: DeviceName
    compiles: bool | None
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

    def further_scores(self, dataset: Dataset, predictions: Predictions) -> dict[str, float]:
        return {}

    def metrics(self, domains: Sequence[Mapping[str, Any]], stream: Stream, store: Store) -> dict[str, Any]:
        return over_domains(domains, stream.domains)

    def curves(self, store: Store) -> Curves:
        return thinned_curves(store.read_table(steps_file(self.id)))


def result_file(trial_id: str) -> str:
    """Written last: a trial is finished once this exists."""
    return f"trials/{trial_id}/result.json"


def _pruned_file(trial_id: str) -> str:
    return f"trials/{trial_id}/pruned.json"


def status_of(result: Result) -> str:
    return "failed" if "error" in result else "pruned" if "pruned" in result else "finished"


def stored_result(store: Store, trial: Trial) -> Result | None:
    """A pruned result stands only while the trial would be pruned again."""
    if store.exists(result_file(trial.id)):
        return dict(store.read_json(result_file(trial.id)))
    if trial.floor and store.exists(_pruned_file(trial.id)):
        result = store.read_json(_pruned_file(trial.id))
        if reason := _reason_to_prune(result["domains"], trial.floor):
            return {**result, "pruned": reason}
    return None


def running_scores(domains: Sequence[Mapping[str, Any]]) -> list[float]:
    """After each domain, the mean mAP of the labelled ones so far."""
    scores = np.array([domain["mAP"] for domain in domains], float)
    return list(np.nancumsum(scores) / np.maximum(np.isfinite(scores).cumsum(), 1))


def _reason_to_prune(domains: Sequence[Mapping[str, Any]], floor: Sequence[float]) -> str | None:
    for domain, score, least in zip(domains, running_scores(domains), floor, strict=False):
        if score < least:
            return (
                f"pruned after {domain['name']}, at a mean mAP of {100 * score:.1f}, under {100 * least:.1f}"
            )
    return None


def steps_file(trial_id: str) -> str:
    return f"trials/{trial_id}/steps.parquet"


def _predictions_file(trial_id: str, position: int) -> str:
    return f"trials/{trial_id}/predictions-{position}.parquet"


def read_predictions(store: Store, trial_id: str, position: int) -> Predictions:
    table = store.read_table(_predictions_file(trial_id, position))
    image, label, score = (table[name].to_numpy() for name in ("image", "label", "score"))
    return Predictions(
        image, np.column_stack([table[corner].to_numpy() for corner in _CORNERS]), label, score
    )


def measure_trial(
    trial: Trial,
    stream: Stream,
    store: Store,
    advance: Advance = no_progress,
    on_domain: Callable[[int, DomainResult], None] = lambda position, domain: None,
) -> Result:
    runtime = Runtime.select(trial.device, trial.run.precision, trial.compiles)
    if runtime.compiles:
        torch.compiler.reset()  # earlier trials of this process would use up the limit on recompilations
    kind = METHODS[trial.method].statistics_kind
    statistics = kind.from_bytes(store.read(trial.statistics)) if kind and trial.statistics else None
    context = Context(runtime, statistics, trial.run.batch_size, trial.seed)
    detector = trial.model.load(store)
    backbone_size = sum(parameter.numel() for parameter in detector.backbone.parameters())
    method = METHODS[trial.method](detector, trial.settings, context)
    del detector, statistics, context  # the method has its own copy of what it needs

    domains = []
    sizes = trial.run.model_dump(include={"short_side", "long_side"})
    with PeakMemory(runtime.device) as memory:
        for position, domain in enumerate(
            run_stream(method, stream.segments(store), **sizes, advance=advance)
        ):
            on_domain(position, domain)
            counts = {
                "images": domain.images,
                "forward_steps": len(domain.steps),
                "backward_steps": domain.backward_steps,
                "non_finite_steps": domain.non_finite_steps,
            }
            times = {"seconds": domain.seconds, "warmup_seconds": domain.warmup_seconds}
            scores = domain.scores | trial.further_scores(
                stream.domains[position].dataset, domain.predictions
            )
            domains.append({"name": domain.name, "mAP": None, "AP50": None, **scores, **counts, **times})
            if pruned := _reason_to_prune(domains, trial.floor):
                break
    metrics = trial.metrics(domains, stream, store) | {"peak_memory_mb": memory.megabytes}
    if "forward_steps" in metrics:
        metrics |= {
            "forward_passes": method.forward_passes * metrics["forward_steps"],
            "trained_parameters": method.trained_parameters,
            "trained_share": method.trained_parameters / backbone_size,
        }
    run = {
        **runtime.describe(),
        "step": "compiled" if method.is_compiled else "eager",
        "code": code_version(),
    }
    return {"metrics": metrics, "domains": domains, "run": run, **({"pruned": pruned} if pruned else {})}


def run_trial(trial: Trial, stream: Stream, store: Store, advance: Advance = no_progress) -> Result:
    """Measure, and keep the result, the curves and the predictions in the store."""
    steps: list[dict[str, Any]] = []

    def keep(position: int, domain: DomainResult) -> None:
        steps.extend({"domain": domain.name, **step} for step in domain.steps)
        image, xyxy, label, score = domain.predictions
        columns = {"image": image, **dict(zip(_CORNERS, xyxy.T, strict=True)), "label": label, "score": score}
        store.write_table(_predictions_file(trial.id, position), pa.table(columns))

    result = measure_trial(trial, stream, store, advance, keep)
    if "pruned" in result:
        store.write_json(_pruned_file(trial.id), {**result, "params": trial.params()})
        return result
    names = dict.fromkeys(name for step in steps for name in step)
    store.write_table(
        steps_file(trial.id), pa.table({name: [step.get(name) for step in steps] for name in names})
    )
    store.write_json(result_file(trial.id), {**result, "params": trial.params()})
    return result
