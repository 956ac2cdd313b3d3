"""One trial's pass over its stream. It can be saved between two batches, and continued from there."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pyarrow as pa
import torch
from filelock import FileLock

from ctaod_core.adaptation.loop import DomainResult, StreamRun
from ctaod_core.adaptation.method import Context
from ctaod_core.adaptation.methods import METHODS
from ctaod_core.metrics.memory import PeakMemory
from ctaod_core.progress import Advance, no_progress
from ctaod_core.runtime import Runtime
from ctaod_platform.code_version import code_version
from ctaod_platform.stages.checkpoints import Checkpoint
from ctaod_platform.stages.streams import Stream
from ctaod_platform.stages.trial_files import Result
from ctaod_platform.stages.trials import MethodCost, Trial, reason_to_prune
from ctaod_platform.store import Store


class Measurement:
    def __init__(self, trial: Trial, stream: Stream, store: Store, resumed: Checkpoint | None = None) -> None:
        self._trial, self._stream, self._store = trial, stream, store
        runtime = Runtime.select(trial.device, trial.run.precision, trial.resources.compile, stream.images)
        if runtime.compiles:
            torch.compiler.reset()  # earlier trials of this process would use up the limit on recompilations
        kind = METHODS[trial.method].statistics_kind
        statistics = kind.from_bytes(store.read(trial.statistics)) if kind and trial.statistics else None
        detector = trial.model.load(store)
        self.method = method = METHODS[trial.method](
            detector, trial.settings, Context(runtime, statistics, trial.run.batch_size, trial.seed)
        )
        backbone = sum(parameter.numel() for parameter in detector.backbone.parameters())
        self._cost = MethodCost(method.forward_passes, method.trained_parameters, backbone)
        sides = trial.run.model_dump(include={"short_side", "long_side"})
        self._run = StreamRun(method, **sides, device_lock=_lock_if_shared(trial, runtime))
        self._memory = PeakMemory(runtime.device)

        self.domains = list(resumed.domains) if resumed else []
        self._current = resumed.current if resumed else None
        self._earlier_peak = resumed.peak_memory_mb if resumed else 0.0
        self._steps = [resumed.steps[: len(resumed.steps) - len(resumed.current.steps)]] if resumed else []
        self.shared_steps = resumed.shared_steps if resumed else 0
        if resumed:
            method.load_state_dict(resumed.state)
        self.untimed = self._run.untimed

    def run(self, advance: Advance = no_progress) -> Iterator[tuple[int, DomainResult]]:
        """The domains that are left, each with its position, until the trial ends or is pruned."""
        segments = enumerate(self._stream.segments(self._store, len(self.domains)), len(self.domains))
        with self._memory:
            for position, segment in segments:
                domain, self._current = self._run.domain(segment, advance, self._current), None
                self._steps.append(_step_table(domain.name, domain.steps))
                self.domains.append(
                    {
                        "name": domain.name,
                        "mAP": None,
                        "AP50": None,
                        **domain.scores,
                        **self._trial.further_scores(segment.dataset, domain.predictions),
                        "images": domain.images,
                        "forward_steps": len(domain.steps),
                        "backward_steps": domain.backward_steps,
                        "second_passes": domain.second_passes,
                        "non_finite_steps": domain.non_finite_steps,
                        "seconds": domain.seconds,
                        "warmup_seconds": domain.warmup_seconds,
                    }
                )
                yield position, domain
                if reason_to_prune(self.domains, self._trial.floor):
                    return

    def steps(self, *more: pa.Table) -> pa.Table:
        """A row for each batch of the finished domains."""
        return pa.concat_tables([*self._steps, *more], promote_options="default")

    def checkpoint(self) -> Checkpoint:
        """While a domain runs, and the method has learnt from just the batches that are finished."""
        current = self._run.progress()
        steps = self.steps(_step_table(self._stream.domains[len(self.domains)].name, current.steps))
        return Checkpoint(
            self.method.state_dict(), self.domains, steps, current, self._peak(), self.shared_steps
        )

    def result(self) -> Result:
        metrics = self._trial.metrics(self.domains, self._stream, self._store, self._cost)
        step = self.method.execution
        pruned = reason_to_prune(self.domains, self._trial.floor)
        return {
            "metrics": metrics | {"peak_memory_mb": self._peak()},
            "domains": self.domains,
            "run": {**self.method.runtime.describe(), "step": step, "code": code_version()},
            **self._trial.details(self._store),
            **({"pruned": pruned} if pruned else {}),
        }

    def _peak(self) -> float:
        return max(self._earlier_peak, self._memory.megabytes)


def _step_table(domain: str, steps: Sequence[Mapping[str, float]]) -> pa.Table:
    names = dict.fromkeys(name for step in steps for name in step)
    signals = {name: [step.get(name) for step in steps] for name in names}
    return pa.table({"domain": pa.array([domain] * len(steps), pa.string()), **signals})


def _lock_if_shared(trial: Trial, runtime: Runtime) -> FileLock | None:
    """Trials on one GPU stream by turns, and load and score side by side. CPU cores are never shared."""
    if runtime.device.type != "cuda" or trial.resources.gpus_per_trial == 1:
        return None
    gpu = torch.cuda.get_device_properties(runtime.device).uuid
    return FileLock(Path(tempfile.gettempdir(), f"ctaod-gpu-{gpu}.lock"))
