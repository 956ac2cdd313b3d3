"""The adaptation loop: one method over one stream, in order, yielding a record per domain."""

import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ctaod_core.adaptation.method import Method
from ctaod_core.data.records import Detections
from ctaod_core.data.streams import Segment, read_batches
from ctaod_core.errors import InputError
from ctaod_core.metrics.coco import coco_scores
from ctaod_core.metrics.predictions import Predictions
from ctaod_core.metrics.voc import voc_scores
from ctaod_core.progress import Advance, no_progress
from ctaod_core.runtime import keep_freed_memory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DomainResult:
    name: str
    images: int
    seconds: float  # from encoded image to final boxes, updates included
    warmup_seconds: float
    scores: dict[str, float]  # empty for a domain without labelled objects
    predictions: Predictions
    steps: list[dict[str, float]]  # per batch: `updated` (0 or 1) and the method's signals

    @property
    def backward_steps(self) -> int:
        return sum(int(step["updated"]) for step in self.steps)

    @property
    def non_finite_steps(self) -> int:
        return sum(int(step.get("non_finite", 0)) for step in self.steps)


def run_stream(
    method: Method,
    stream: Iterable[Segment],
    *,
    short_side: int | None = None,
    long_side: int | None = None,
    advance: Advance = no_progress,
) -> Iterator[DomainResult]:
    """Each segment's dataset has the detector's classes. Its labels are used for scoring only."""
    keep_freed_memory()
    runtime = method.runtime
    warm_shapes: set[tuple[int, ...]] = set()
    for segment in stream:
        if segment.dataset.classes != method.detector.classes:
            raise InputError(f"{segment.dataset.name}: its classes are not the detector's; relabel it first")
        if segment.reset:
            method.reset()
        batches = read_batches(
            segment,
            method.batch_size,
            short_side or method.detector.short_side,
            long_side,
            pinned=runtime.device.type == "cuda",
        )
        found, signals, warmup_seconds, reporting_seconds = [], [], 0.0, 0.0
        started = time.perf_counter()
        for batch in batches:
            images = batch.images.to(runtime.device)
            # Compiled code may compile again for a new shape; eager code needs one warm-up in all.
            if not warm_shapes or (method.is_compiled and images.pixels.shape not in warm_shapes):
                runtime.synchronize()
                warmup_started = time.perf_counter()
                method.warm_up(images)
                runtime.synchronize()
                warmup_seconds += time.perf_counter() - warmup_started
                warm_shapes.add(images.pixels.shape)
            step = method.step(images)
            # Read only at the domain's end, so that the host never waits for a batch's boxes.
            detections = Detections._make(field.to("cpu", non_blocking=True) for field in step.detections)
            found.append((detections, batch.rows, batch.scales))
            signals.append({"updated": step.updated, **step.signals})
            reporting_started = time.perf_counter()
            advance(len(batch.rows))
            reporting_seconds += time.perf_counter() - reporting_started
        runtime.synchronize()
        predictions = Predictions.join([_in_original_pixels(*entry) for entry in found])
        seconds = time.perf_counter() - started - warmup_seconds - reporting_seconds

        steps = [{name: float(value) for name, value in step.items()} for step in signals]
        scores = (voc_scores if segment.metric == "voc" else coco_scores)(segment.dataset, predictions)
        result = DomainResult(
            segment.name, len(segment.dataset), seconds, warmup_seconds, scores, predictions, steps
        )
        if result.non_finite_steps:
            message = (
                "%s: %d of %d batches gave NaN or infinity. Their boxes may be lost; lower the learning rate"
            )
            log.warning(message, segment.name, result.non_finite_steps, len(steps))
        yield result


def _in_original_pixels(detections: Detections, rows: list[int], scales: NDArray[np.float64]) -> Predictions:
    xyxy, labels, scores, valid = (field.numpy() for field in detections)
    image = np.broadcast_to(np.array(rows)[:, None], valid.shape)
    original = (xyxy / scales[:, None]).astype(np.float32)
    return Predictions(image[valid], original[valid], labels[valid], scores[valid])
