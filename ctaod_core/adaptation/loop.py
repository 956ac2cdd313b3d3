"""The adaptation loop: one method over one stream, in order, yielding a record per domain."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctaod_core.adaptation.method import Method
from ctaod_core.data.records import Detections, Images
from ctaod_core.data.streams import Segment, read_batches
from ctaod_core.errors import InputError
from ctaod_core.metrics.coco import coco_scores
from ctaod_core.metrics.predictions import Predictions
from ctaod_core.metrics.voc import voc_scores
from ctaod_core.progress import Advance, no_progress
from ctaod_core.runtime import keep_freed_memory

log = logging.getLogger(__name__)

_BATCHES_PER_READING = 64  # in between, the host does not wait for a batch's boxes


class DomainProgress(NamedTuple):
    """The finished batches of a domain."""

    images: int = 0
    seconds: float = 0.0
    warmup_seconds: float = 0.0
    predictions: Sequence[Predictions] = ()
    steps: Sequence[dict[str, float]] = ()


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
    def second_passes(self) -> int:
        return sum(int(step.get("second_pass", 0)) for step in self.steps)

    @property
    def non_finite_steps(self) -> int:
        return sum(int(step.get("non_finite", 0)) for step in self.steps)


class StreamRun:
    """Feeds a method one domain after another, and times it."""

    def __init__(
        self,
        method: Method,
        *,
        short_side: int | None = None,
        long_side: int | None = None,
        device_lock: AbstractContextManager[Any] | None = None,
    ) -> None:
        """Runs that share a device hold `device_lock` while they are timed, so each is as fast as alone."""
        keep_freed_memory()
        self._method, self._runtime = method, method.runtime
        self._sides = method.detector.sides(short_side, long_side)
        self._device_lock = device_lock or nullcontext()
        self._warm_shapes: set[tuple[int, ...]] = set()
        self._started = 0.0  # moved on by whatever is not timed
        self._stopped = 0.0  # while something is not

    def domain(
        self, segment: Segment, advance: Advance = no_progress, resumed: DomainProgress | None = None
    ) -> DomainResult:
        """Labels are used for scoring only. With `resumed`, the method must have its state from then."""
        if segment.dataset.classes != self._method.detector.classes:
            raise InputError(f"{segment.dataset.name}: its classes are not the detector's; relabel it first")
        if segment.reset and resumed is None:
            self._method.reset()
        with self._device_lock:
            done = self._stream(segment, advance, resumed or DomainProgress())
        predictions = Predictions.join(done.predictions)
        scores = (voc_scores if segment.metric == "voc" else coco_scores)(segment.dataset, predictions)
        result = DomainResult(
            segment.name,
            done.images,
            done.seconds,
            done.warmup_seconds,
            scores,
            predictions,
            list(done.steps),
        )
        if result.non_finite_steps:
            message = (
                "%s: %d of %d batches gave NaN or infinity. Their boxes may be lost; lower the learning rate"
            )
            log.warning(message, segment.name, result.non_finite_steps, len(result.steps))
        return result

    def progress(self) -> DomainProgress:
        """Of the domain that is running, without the time of a batch that is under way."""
        self._read()
        return DomainProgress(
            self._images, self._seconds, self._warmup_seconds, [*self._found], [*self._steps]
        )

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """For work on the host in the middle of a domain."""
        if self._stopped:
            yield
            return
        self._stopped = time.perf_counter()
        try:
            yield
        finally:
            self._started, self._stopped = self._started + time.perf_counter() - self._stopped, 0.0

    def _stream(self, segment: Segment, advance: Advance, done: DomainProgress) -> DomainProgress:
        self._images, self._seconds, self._warmup_seconds = done[:3]
        self._found, self._steps = list(done.predictions), list(done.steps)
        self._unread: list[tuple[Detections, list[int], NDArray[np.float64], dict[str, Any]]] = []
        self._started, self._stopped = time.perf_counter() - done.seconds, 0.0
        device = self._runtime.device
        batches = read_batches(
            segment, self._method.batch_size, *self._sides, start=done.images, pinned=device.type == "cuda"
        )
        with self.untimed():  # finding its place again is no part of a resumed domain's work
            first = list(islice(batches, 1 if done.images else 0))
        for batch in chain(first, batches):
            images = batch.images.to(device)
            self._warm_up(images)
            step = self._method.step(images)
            detections = Detections._make(field.to("cpu", non_blocking=True) for field in step.detections)
            self._unread.append(
                (detections, batch.rows, batch.scales, {"updated": step.updated, **step.signals})
            )
            self._images += len(batch.rows)
            if len(self._unread) == _BATCHES_PER_READING:
                self._read()
            self._seconds = time.perf_counter() - self._started
            with self.untimed():
                advance(len(batch.rows))
        return self.progress()._replace(seconds=time.perf_counter() - self._started)

    def _warm_up(self, images: Images) -> None:
        if self._warm_shapes and (self._runtime.has_free_shapes or images.pixels.shape in self._warm_shapes):
            return
        self._runtime.synchronize()
        with self.untimed():
            self._method.warm_up(images)
            self._runtime.synchronize()
            self._warmup_seconds += time.perf_counter() - self._stopped
        self._warm_shapes.add(images.pixels.shape)

    def _read(self) -> None:
        self._runtime.synchronize()
        if self._unread:
            self._found.append(Predictions.join([in_original_pixels(*each[:3]) for each in self._unread]))
            self._steps += [{name: float(value) for name, value in each[3].items()} for each in self._unread]
            self._unread = []


def run_stream(
    method: Method,
    stream: Iterable[Segment],
    *,
    short_side: int | None = None,
    long_side: int | None = None,
    advance: Advance = no_progress,
) -> Iterator[DomainResult]:
    """Each segment's dataset has the detector's classes."""
    run = StreamRun(method, short_side=short_side, long_side=long_side)
    return (run.domain(segment, advance) for segment in stream)


def in_original_pixels(detections: Detections, rows: list[int], scales: NDArray[np.float64]) -> Predictions:
    xyxy, labels, scores, valid = (field.numpy() for field in detections)
    image = np.broadcast_to(np.array(rows)[:, None], valid.shape)
    original = (xyxy / scales[:, None]).astype(np.float32)
    return Predictions(image[valid], original[valid], labels[valid], scores[valid])
