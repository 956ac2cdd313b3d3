"""The source model of a study: given weights, or a recipe whose result the store keeps."""

from dataclasses import dataclass
from pathlib import Path

from ctaod_core.adaptation.parts import Part, parts_of
from ctaod_core.data.dataset import Dataset
from ctaod_core.data.indexing import dataset_key
from ctaod_core.detectors.backbones import Backbone, pretrained_file
from ctaod_core.detectors.base import Detector
from ctaod_core.detectors.faster_rcnn import FasterRcnn
from ctaod_core.detectors.loading import load_detector, locate_weights, weights_key
from ctaod_core.errors import InputError
from ctaod_core.hashing import content_key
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
    backbone: str  # of a Faster R-CNN; else empty
    given: WeightsSpec | None  # None: trained into the store

    @property
    def file(self) -> str:
        return f"models/{self.key}/model.safetensors"

    @property
    def curve_file(self) -> str:
        return f"models/{self.key}/curve.json"

    def load(self, store: Store) -> Detector:
        if self.given is None:
            with store.local_file(self.file) as path:
                return load_detector(path)
        if _given_key(self.given) != self.key:
            raise InputError(f"{self.given.weights}: these are not the weights that the job started with")
        return load_detector(self.given.weights, self.given.classes)


@dataclass(frozen=True)
class Training:
    model: SourceModel
    recipe: Recipe
    datasets: list[Dataset]


def _given_key(spec: WeightsSpec) -> str:
    return content_key(weights_key(locate_weights(spec.weights)), spec.classes)


def plan_given_model(spec: WeightsSpec) -> SourceModel:
    """Loads the weights once, so that wrong ones fail before any trial."""
    detector = load_detector(spec.weights, spec.classes)
    name = spec.weights
    if (path := Path(name).expanduser()).exists():  # workers have another working folder
        name, spec = path.absolute().name, spec.model_copy(update={"weights": str(path.absolute())})
    backbone = detector.settings.backbone if isinstance(detector, FasterRcnn) else ""
    return SourceModel(
        _given_key(spec),
        name,
        detector.classes,
        detector.short_side,
        parts_of(detector.backbone),
        backbone,
        spec,
    )


def plan_training(recipe: Recipe, datasets: Datasets) -> Training:
    backbone = Backbone(recipe.model.backbone, pretrained=False)  # a wrong one fails here, not on a worker
    backbone.freeze_stages(recipe.training.frozen_stages)
    own = [datasets.indexed(datasets.with_objects(spec, recipe.classes)) for spec in recipe.datasets]
    trained = {label for dataset in own for label in dataset.objects.label[~dataset.objects.ignore].tolist()}
    if absent := [name for label, name in enumerate(recipe.classes) if label not in trained]:
        raise InputError(f"detector.classes: the training datasets have no box of: {', '.join(absent)}")
    start = weights_key(Path(pretrained_file(recipe.model.backbone))) if recipe.training.pretrained else None
    data = [(dataset_key(dataset), spec.repeat) for dataset, spec in zip(own, recipe.datasets, strict=True)]
    key = stage_key("model", data, start, recipe.model.plain(), recipe.training.plain())
    name = f"faster-rcnn-{recipe.model.backbone}"
    return Training(
        SourceModel(
            key,
            name,
            recipe.classes,
            recipe.model.short_side,
            parts_of(backbone),
            recipe.model.backbone,
            None,
        ),
        recipe,
        own,
    )
