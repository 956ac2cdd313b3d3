"""The source model of a study: given weights, or a recipe whose result the store keeps."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ctaod_core.adaptation.parts import Part, parts_of
from ctaod_core.data.dataset import Dataset
from ctaod_core.detectors.backbones import pretrained_file
from ctaod_core.detectors.base import Detector
from ctaod_core.detectors.loading import load_detector, locate_weights, weights_key
from ctaod_core.detectors.pyramid_detector import PyramidDetector, build_detector
from ctaod_core.errors import InputError
from ctaod_core.generalization.combination import Combination
from ctaod_core.hashing import content_key
from ctaod_platform.filesystems import is_uri
from ctaod_platform.mirror import mirrored, place_of
from ctaod_platform.specs import Recipe, WeightsSpec
from ctaod_platform.stages import stage_key
from ctaod_platform.stages.datasets import Datasets
from ctaod_platform.store import Store


@dataclass(frozen=True)
class SourceModel:
    key: str
    name: str
    classes: tuple[str, ...]
    short_side: int
    parts: frozenset[Part]
    backbone: str  # empty unless it is one of our pyramid detectors
    given: WeightsSpec | None  # None: trained into the store

    @property
    def file(self) -> str:
        return _model_file(self.key)

    @property
    def record_file(self) -> str:
        return f"models/{self.key}/training.json"

    @property
    def checkpoint_file(self) -> str:
        return f"models/{self.key}/checkpoint.safetensors"

    def is_in(self, store: Store) -> bool:
        """Given weights need no place there."""
        return self.given is not None or store.exists(self.file)

    def load(self, store: Store) -> Detector:
        with loaded_weights(self.key, self.given, store) as (_, detector):
            return detector


@dataclass(frozen=True)
class Training:
    model: SourceModel
    recipe: Recipe
    datasets: Sequence[Dataset]
    held_out: Sequence[Dataset]  # empty where the last checkpoint is kept


def _model_file(key: str) -> str:
    return f"models/{key}/model.safetensors"


@contextmanager
def loaded_weights(key: str, given: WeightsSpec | None, store: Store) -> Iterator[tuple[str, Detector]]:
    """Their name or place on this node, until the block ends, and the detector."""
    if given is None:
        with store.local_file(_model_file(key)) as path:
            yield str(path), load_detector(path)
    elif _given_key(weights := _on_this_node(given), given) == key:
        yield weights, load_detector(weights, given.classes)
    else:
        raise InputError(f"{given.weights}: these are not the weights that the job started with")


def _on_this_node(spec: WeightsSpec) -> str:
    if is_uri(spec.weights) and not mirrored(spec.weights).exists():
        raise InputError(f"{spec.weights}: no such weights file or folder")
    return str(place_of(spec.weights)) if is_uri(spec.weights) else spec.weights


def _given_key(weights: str, spec: WeightsSpec) -> str:
    return content_key(weights_key(locate_weights(weights)), spec.classes)


def plan_given_model(spec: WeightsSpec) -> SourceModel:
    """Loads the weights once, so that wrong ones fail before any trial."""
    detector = load_detector(weights := _on_this_node(spec), spec.classes)
    name = Path(weights).name if is_uri(spec.weights) else spec.weights
    if (path := Path(spec.weights).expanduser()).exists():  # workers have another working folder
        name, spec = path.absolute().name, spec.model_copy(update={"weights": str(path.absolute())})
    backbone = detector.settings.backbone if isinstance(detector, PyramidDetector) else ""
    return SourceModel(
        _given_key(weights, spec),
        name,
        detector.classes,
        detector.short_side,
        parts_of(detector),
        backbone,
        spec,
    )


def plan_training(recipe: Recipe, datasets: Datasets) -> Training:
    model, training = recipe.model, recipe.training
    with torch.device("meta"):  # what cannot be built fails here, not on a worker
        detector = build_detector(model, recipe.classes)
        detector.backbone.freeze_stages(training.frozen_stages)
        Combination(detector, recipe.objectives, training)
    own, keys = zip(*(datasets.for_training(spec, recipe.classes) for spec in recipe.datasets), strict=True)
    trained = {
        label for dataset in own for label in np.unique(dataset.objects.label[~dataset.objects.ignore])
    }
    if absent := [name for label, name in enumerate(recipe.classes) if label not in trained]:
        raise InputError(f"classes: the training datasets have no box of: {', '.join(absent)}")
    judges = recipe.held_out if training.scored_checkpoints > 1 else ()
    held_out = [datasets.for_training(spec, recipe.classes, "val") for spec in judges]
    key = stage_key(
        "model",
        [(key, spec.repeat) for key, spec in zip(keys, recipe.datasets, strict=True)],
        [key for _, key in held_out],
        _pretrained_key(model.backbone) if training.pretrained else None,
        recipe.model_dump(mode="json", include={"model", "training", "objectives"}),
    )
    name, parts = f"{model.architecture}-{model.backbone}", parts_of(detector)
    source = SourceModel(key, name, recipe.classes, model.short_side, parts, model.backbone, None)
    return Training(source, recipe, own, [dataset for dataset, _ in held_out])


@functools.cache
def _pretrained_key(backbone: str) -> str:
    return weights_key(Path(pretrained_file(backbone)))
