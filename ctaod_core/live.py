"""Adapting inside the user's own program, frame by frame."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self, overload

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from ctaod_core.adaptation import DEFAULT_METHOD
from ctaod_core.adaptation.bundle import Bundle, Manifest
from ctaod_core.adaptation.loop import in_original_pixels
from ctaod_core.adaptation.method import Context
from ctaod_core.adaptation.methods import METHODS
from ctaod_core.adaptation.statistics import source_sample
from ctaod_core.data.class_maps import relabel
from ctaod_core.data.frames import frame_image
from ctaod_core.data.images import Sides
from ctaod_core.data.reading import read_dataset
from ctaod_core.data.records import Detections, Images
from ctaod_core.data.streams import batch_of
from ctaod_core.detectors.base import Detector
from ctaod_core.detectors.loading import is_published, load_detector, locate_weights
from ctaod_core.detectors.wrapping import wrap_model
from ctaod_core.errors import InputError
from ctaod_core.hashing import tensors_key
from ctaod_core.runtime import DeviceName, Precision, Runtime, keep_freed_memory
from ctaod_core.settings import parse_settings


class Boxes(NamedTuple):
    """One frame's, best first."""

    xyxy: NDArray[np.floating]  # (N, 4) in the frame's pixels
    scores: NDArray[np.floating]
    names: NDArray[np.str_]
    labels: NDArray[np.int64]  # index into the detector's `classes`

    def above(self, score: float) -> "Boxes":
        return Boxes._make(field[self.scores > score] for field in self)


def _detector_of(model: Any, classes: Sequence[str] | None) -> Detector:
    return load_detector(model, classes) if isinstance(model, str | Path) else wrap_model(model, classes)


@contextmanager
def _own_modes() -> Iterator[None]:
    """Programs often detect under autocast or without gradients. A method chooses both for itself."""
    with (
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        yield


class AdaptiveDetector:
    """A detector that adapts to the frames it is called with. Use one for each camera and thread."""

    @_own_modes()
    def __init__(
        self,
        model: Any,
        source: str | Path | None = None,
        *,
        method: str = DEFAULT_METHOD,
        classes: Sequence[str] | None = None,
        short_side: int | None = None,
        long_side: int | None = None,
        batch_size: int = 1,
        device: DeviceName = "auto",
        precision: Precision = "auto",
        seed: int = 0,
        **settings: Any,
    ) -> None:
        """`model` is in memory, or a name or path. `source` holds images like its training data."""
        kind, runtime = METHODS[method].statistics_kind, Runtime.select(device, precision)
        own = parse_settings(METHODS[method].settings_type, settings, method)
        if kind and source is None:
            raise InputError(f"{method} needs `source`: a folder of images like the detector's training data")
        detector = _detector_of(model, classes)
        sides = detector.sides(short_side, long_side)
        values = {"method": method, "settings": own.plain(), "classes": detector.classes, "seed": seed}
        values |= {"short_side": sides.short_side, "long_side": sides.long_side, "batch_size": batch_size}
        values |= {"precision": precision, "weights_key": tensors_key(detector.state_dict())}
        manifest, statistics = parse_settings(Manifest, values, ""), None
        if kind and source is not None:
            dataset = read_dataset(source, split="train")
            if kind.needs_labels and not dataset.labelled:
                raise InputError(f"{source}: {method} needs a source with labels, and none were found here")
            dataset = relabel(dataset, detector.classes).dataset if kind.needs_labels else dataset
            run = manifest.model_dump(include={"short_side", "long_side", "batch_size"})
            sample = source_sample(dataset, own)  # type: ignore[arg-type]
            statistics = kind.collect(detector, sample, own, runtime, **run).to_bytes()
        weights = None
        if isinstance(model, str | Path):
            weights = model if is_published(str(model)) else locate_weights(model)
        self._start(Bundle(manifest, statistics, weights), detector, device)

    @classmethod
    @_own_modes()
    def load(cls, folder: str | Path, model: Any = None, *, device: DeviceName = "auto") -> Self:
        """From `save` or `ctaod export`. A bundle that was saved from a model in memory needs it again."""
        bundle, loaded = Bundle.read(Path(folder).expanduser()), cls.__new__(cls)
        given = None if model is None else _detector_of(model, bundle.manifest.classes)
        loaded._start(bundle, bundle.detector(given), device)
        return loaded

    def _start(self, bundle: Bundle, detector: Detector, device: DeviceName) -> None:
        keep_freed_memory()
        manifest, kind = bundle.manifest, METHODS[bundle.manifest.method]
        self._bundle, self.classes = replace(bundle, state=None), detector.classes
        self._sides: Sides = detector.sides(manifest.short_side, manifest.long_side)
        statistics = kind.statistics_kind and kind.statistics_kind.from_bytes(bundle.statistics or b"")
        runtime = Runtime.select(device, manifest.precision, compiles=False)
        settings = parse_settings(kind.settings_type, manifest.settings, manifest.method)
        self.method = kind(
            detector, settings, Context(runtime, statistics, manifest.batch_size, manifest.seed)
        )
        self._unlearnt: list[Image.Image] = []
        self._warm_shapes: set[torch.Size] = set()
        self.signals: dict[str, float] = {}  # of the last step
        if bundle.state:
            try:
                self.method.load_state_dict(bundle.state)
            except RuntimeError:
                raise InputError("this bundle's state file belongs to another method or detector") from None

    @overload
    def __call__(self, frames: list[Any] | tuple[Any, ...]) -> list[Boxes]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, frames: object) -> Boxes: ...
    def __call__(self, frames: Any) -> Boxes | list[Boxes]:
        """Detects, and then adapts. A list is one batch."""
        if isinstance(frames, list | tuple):
            return self._detect([*map(frame_image, frames)], learn=True) if frames else []
        # A method that takes gradient steps was tuned for its batch size, so it waits for a whole batch.
        waits = self.method.trained_parameters > 0 and self.method.batch_size > 1
        (boxes,) = self._detect([image := frame_image(frames)], learn=not waits)
        if waits:
            self._unlearnt.append(image.copy())  # a camera may write its next frame into the same memory
        if len(self._unlearnt) == self.method.batch_size:
            batch, self._unlearnt = self._unlearnt, []
            self._detect(batch, learn=True)
        return boxes

    def save(self, folder: str | Path) -> None:
        """With what it has learnt. Saving to the same folder again writes only that."""
        replace(self._bundle, state=self.method.state_dict()).write(Path(folder))

    def reset(self) -> None:
        """Back to the source model."""
        self.method.reset()
        self._unlearnt = []

    @_own_modes()
    def _detect(self, frames: list[Image.Image], *, learn: bool) -> list[Boxes]:
        batch = batch_of([*range(len(frames))], frames, self._sides)
        images = batch.images.to(self.method.runtime.device)
        detections = self._step(images) if learn else self.method.predict(images)
        found = in_original_pixels(
            Detections._make(each.cpu() for each in detections), batch.rows, batch.scales
        )
        names = np.array(self.classes)
        return [
            Boxes(own.xyxy, own.score, names[own.label], own.label)
            for own in (found.select(found.image == row) for row in batch.rows)
        ]

    def _step(self, images: Images) -> Detections:
        if not self.method.runtime.has_free_shapes and images.pixels.shape not in self._warm_shapes:
            self.method.warm_up(images)
            self._warm_shapes.add(images.pixels.shape)
        step = self.method.step(images)
        self.signals = {"updated": step.updated, **{name: float(each) for name, each in step.signals.items()}}
        return step.detections
