"""What is timed. Each contender has a process to itself, for its own allocator and its own peak memory."""

import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from ctaod_core.adaptation.loop import run_stream
from ctaod_core.adaptation.method import Context
from ctaod_core.adaptation.methods import METHODS
from ctaod_core.data.batching import prefetch
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.streams import Segment, corrupted_segment
from ctaod_core.detectors.backbones import Backbone
from ctaod_core.detectors.loading import load_detector
from ctaod_core.generalization.objectives.rapt import Rapt
from ctaod_core.metrics.memory import PeakMemory
from ctaod_core.metrics.predictions import Predictions
from ctaod_core.runtime import Runtime
from ctaod_core.training.batches import TrainingBatches
from ctaod_core.training.loop import Trainer
from ctaod_core.training.settings import TrainingSettings
from plain_loop import PlainLoop, Source
from stock import Boxes, Stock, decoded, load_stock

_PRELOADED = ["ctaod_core.adaptation.loop", "ctaod_core.training.loop", "ctaod_core.detectors.loading"]


@dataclass(frozen=True)
class Work:
    weights: str
    cache: (
        Path  # holds the source statistics: ours under the name of their settings' type, and the plain loop's
    )
    turns: Sequence[Dataset]  # the first is the warm-up
    batch_size: int
    short_side: int
    runtime: Runtime


class Turn(NamedTuple):
    seconds: float
    found: Predictions | None = None
    loss: float | None = None
    warmup_seconds: float = 0
    rapt_seconds: float = 0


@dataclass
class Outcome:
    turns: list[Turn] = field(default_factory=list)
    megabytes: float = 0

    @property
    def seconds(self) -> float:
        return sum(turn.seconds for turn in self.turns[1:])

    @property
    def warmup_seconds(self) -> float:
        return self.turns[0].seconds + sum(turn.warmup_seconds for turn in self.turns)


Contender = Callable[[Work], Iterator[Turn]]  # it sets up when called, and works as it is iterated


def our_stream(work: Work, name: str, corruption: str | None = None, **settings: Any) -> Iterator[Turn]:
    kind = METHODS[name]
    needed = kind.statistics_kind
    statistics = needed and needed.from_bytes((work.cache / needed.settings_type.__name__).read_bytes())
    context = Context(work.runtime, statistics, work.batch_size)
    method = kind(load_detector(work.weights), kind.settings_type(**settings), context)
    segments = (
        corrupted_segment(each, corruption) if corruption else Segment("turn", each) for each in work.turns
    )
    return (
        Turn(domain.seconds, domain.predictions, domain.steps[-1].get("image_loss"), domain.warmup_seconds)
        for domain in run_stream(method, segments, short_side=work.short_side)
    )


def _stock_model(work: Work, tuned: bool) -> Stock:
    stock = load_stock(work.weights, work.short_side)
    stock.model.to(
        work.runtime.device, memory_format=torch.channels_last if tuned else torch.contiguous_format
    )
    return stock


def cached_source(folder: Path, device: torch.device) -> Source:
    fields = torch.load(folder / "precisions", weights_only=True)
    return Source(*tree_map_only(torch.Tensor, lambda each: each.to(device), fields))


def as_predictions(found: Boxes) -> Predictions:
    image = np.repeat(np.arange(len(found)), [len(each["scores"]) for each in found])
    xyxy, label, score = (torch.cat([each[key] for each in found]) for key in ("boxes", "labels", "scores"))
    return Predictions(image, xyxy.float().cpu().numpy(), label.cpu().numpy(), score.float().cpu().numpy())


def stock_stream(work: Work, *, adapts: bool, tuned: bool) -> Iterator[Turn]:
    """`tuned` adds bf16 autocast and channels-last."""
    stock, device = _stock_model(work, tuned), work.runtime.device
    loop = PlainLoop(stock, cached_source(work.cache, device)) if adapts else None

    def turn(dataset: Dataset) -> Turn:
        started, found, loss = time.perf_counter(), [], None
        files = batched(map(dataset.encoded, range(len(dataset))), work.batch_size)
        for images in prefetch(decoded, files):
            images = [image.to(device) for image in images]
            if loop:
                boxes, loss = loop.step(images, bf16=tuned)
            else:
                with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=tuned):
                    boxes = stock.run(images)[0]
            found += boxes
        predictions = as_predictions(found)
        return Turn(time.perf_counter() - started, predictions, loss)

    return map(turn, work.turns)


def _training(work: Work) -> tuple[TrainingSettings, TrainingBatches, list[int]]:
    """As torchvision trains, with the stem and the first stage frozen. The list has each turn's steps."""
    settings = TrainingSettings(batch_size=work.batch_size, frozen_stages=2)
    steps = [max(len(dataset) // work.batch_size, 1) for dataset in work.turns]
    return settings, TrainingBatches(work.turns[1:], [1] * len(steps[1:]), settings, work.short_side), steps


def _timed(losses: Iterator[torch.Tensor], turns: list[int]) -> Iterator[Turn]:
    for steps in turns:
        started = time.perf_counter()
        loss = float(torch.stack([next(losses) for _ in range(steps)]).mean())
        yield Turn(time.perf_counter() - started, loss=loss)


def our_training(work: Work, objectives: str) -> Iterator[Turn]:
    (settings, batches, turns), detector = _training(work), load_detector(work.weights)
    stages: Any = detector.backbone
    stages.freeze_stages(settings.frozen_stages)
    steps = Trainer(detector, batches, settings, work.runtime, objectives).steps()
    return _timed((torch.stack(list(step.losses.values())).sum() for step in steps), turns)


def rapt_weighing(work: Work) -> Iterator[Turn]:
    """Training with RAPT. Timing it from within tells a few percent apart, which two runs cannot."""
    weigh, spent = Rapt.revised, []

    def timed(*arguments: Any) -> Any:
        work.runtime.synchronize()
        started, result = time.perf_counter(), weigh(*arguments)
        work.runtime.synchronize()
        spent.append(time.perf_counter() - started)
        return result

    with mock.patch.object(Rapt, "revised", timed):
        for turn in our_training(replace(work, runtime=replace(work.runtime, compiles=False)), "rapt"):
            yield turn._replace(rapt_seconds=sum(spent))
            spent.clear()


def stock_training(work: Work, *, tuned: bool) -> Iterator[Turn]:
    """On our loader's images, so that both see the same."""
    (settings, batches, turns), stock, device = (
        _training(work),
        _stock_model(work, tuned),
        work.runtime.device,
    )
    if isinstance(stock.body, Backbone):
        stock.body.freeze_stages(settings.frozen_stages)
    else:
        for name, parameter in stock.body.named_parameters():
            parameter.requires_grad_(name.startswith(("layer2", "layer3", "layer4")))
    trained = [parameter for parameter in stock.model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trained, settings.lr, momentum=0.9, weight_decay=settings.weight_decay)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 1e-3, total_iters=settings.warmup_steps)

    def losses() -> Iterator[torch.Tensor]:
        for images, targets in prefetch(batches.batch, range(settings.steps)):
            images, targets = images.to(device), targets.to(device)
            pixels = [own[:, :height, :width] / 255 for own, (height, width) in zip(*images, strict=True)]
            truth = [
                {"boxes": xyxy[kept], "labels": labels[kept] + 1}
                for xyxy, labels, kept in zip(targets.xyxy, targets.labels, targets.is_object(), strict=True)
            ]
            with torch.autocast(device.type, torch.bfloat16, enabled=tuned):
                loss = torch.stack([each.float() for each in stock.model(pixels, truth).values()]).sum()
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, settings.clip_norm)
            optimizer.step()
            warm_up.step()
            yield loss.detach()

    return _timed(losses(), turns)


def _serve(contender: Contender, work: Work, threads: int, pipe: Connection) -> None:
    torch.set_num_threads(threads)
    turns = contender(work)
    pipe.send(None)
    with PeakMemory(work.runtime.device) as memory:
        while pipe.recv():
            pipe.send(next(turns))
    pipe.send(memory.megabytes)


def race(contenders: Sequence[Contender], work: Work) -> list[Outcome]:
    """They take turns, so that a machine whose speed drifts slows all of them."""
    context, pipes, processes = multiprocessing.get_context("forkserver"), [], []
    context.set_forkserver_preload(_PRELOADED)
    for contender in contenders:
        ours, theirs = context.Pipe()
        arguments = contender, work, torch.get_num_threads(), theirs
        processes.append(context.Process(target=_serve, args=arguments, daemon=True))
        processes[-1].start()
        theirs.close()
        ours.recv()
        pipes.append(ours)
    outcomes = [Outcome() for _ in contenders]
    for _ in work.turns:
        for pipe, outcome in zip(pipes, outcomes, strict=True):
            pipe.send(True)
            outcome.turns.append(pipe.recv())
    for pipe, outcome, process in zip(pipes, outcomes, processes, strict=True):
        pipe.send(False)
        outcome.megabytes = pipe.recv()
        process.join()
    return outcomes
