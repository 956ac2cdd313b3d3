"""A folder with all that a method needs to run elsewhere: weights or their name, statistics and settings."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import PositiveInt
from torch import Tensor

from ctaod_core.data.files import read_json, reading
from ctaod_core.detectors.base import Detector
from ctaod_core.detectors.checkpoints import read_safetensors
from ctaod_core.detectors.loading import is_published, load_detector, locate_weights
from ctaod_core.errors import InputError
from ctaod_core.hashing import file_digest, tensors_key
from ctaod_core.hub import MODEL_FILES
from ctaod_core.runtime import Precision
from ctaod_core.settings import Seed, Settings, parse_settings

FORMAT_VERSION = 1
MANIFEST, _STATISTICS, _STATE, _WEIGHTS = (
    "bundle.json",
    "statistics.safetensors",
    "state.safetensors",
    "weights",
)


class Manifest(Settings):
    version: int = FORMAT_VERSION
    method: str
    settings: dict[str, Any]
    short_side: PositiveInt
    long_side: PositiveInt | None
    batch_size: PositiveInt
    precision: Precision
    seed: Seed
    classes: tuple[str, ...]
    weights: str | None = None  # a published name, a file or folder in the bundle, or none
    weights_key: str  # of the loaded tensors, wherever they came from
    statistics_digest: str | None = None


@dataclass(frozen=True)
class Bundle:
    manifest: Manifest
    statistics: bytes | None
    weights: str | Path | None  # as `load_detector` takes them
    state: Mapping[str, Tensor] | None = None

    @classmethod
    def read(cls, folder: Path) -> "Bundle":
        if not (path := folder / MANIFEST).is_file():
            raise InputError(f"{folder}: not a bundle: it has no {MANIFEST}")
        with reading(path):
            if (version := (values := read_json(path))["version"]) > FORMAT_VERSION:
                raise ValueError(f"a newer ctaod wrote it (format {version}); upgrade ctaod")
        manifest, statistics = parse_settings(Manifest, values, str(path)), None
        if manifest.statistics_digest:
            with reading(path := folder / _STATISTICS):
                if file_digest(path) != manifest.statistics_digest:
                    raise ValueError("it is damaged, or belongs to another bundle")
                statistics = path.read_bytes()
        weights: str | Path | None = manifest.weights
        if weights and Path(weights).with_suffix("") == Path(_WEIGHTS):
            weights = folder.absolute() / weights
        state = read_safetensors(folder / _STATE)[0] if (folder / _STATE).exists() else None
        return cls(manifest, statistics, weights, state)

    def detector(self, given: Detector | None = None) -> Detector:
        if given is None and self.weights is None:
            raise InputError("this bundle was saved from a model in memory; pass that model too")
        detector = given or load_detector(str(self.weights), self.manifest.classes)
        if tensors_key(detector.state_dict()) != self.manifest.weights_key:
            raise InputError(f"{'the model' if given else self.weights}: not the weights of this bundle")
        return detector.named(self.manifest.classes, "the model")

    def write(self, folder: Path) -> None:
        """The manifest comes last. Over an earlier copy of this same bundle, it replaces just the state."""
        folder = folder.expanduser().absolute()
        with reading(folder):
            folder.mkdir(parents=True, exist_ok=True)
            if is_taken := any(each.name != "lost+found" for each in folder.glob("[!.]*")):
                if not ((folder / MANIFEST).is_file() and self._is_same(there := Bundle.read(folder))):
                    raise ValueError("it holds something else than this bundle; choose a new folder")
                if there.state and not self.state:
                    raise ValueError("a detector has saved what it learnt there; choose a new folder")
            # Inside it, since it may be a mounted volume.
            with tempfile.TemporaryDirectory(prefix=".", dir=folder) as temporary:
                new = Path(temporary)
                if self.state:
                    (new / _STATE).write_bytes(safetensors.torch.save(dict(self.state)))
                if not is_taken:
                    self._fill(new)
                for path in sorted(new.iterdir(), key=lambda each: each.name == MANIFEST):
                    path.replace(folder / path.name)

    def _is_same(self, other: "Bundle") -> bool:
        own, theirs = (
            each.manifest.model_dump(exclude={"weights", "statistics_digest"}) for each in (self, other)
        )
        return own == theirs and self.statistics == other.statistics

    def _fill(self, folder: Path) -> None:
        placed = {"weights": self.weights and self._place_weights(str(self.weights), folder)}
        if self.statistics:
            (folder / _STATISTICS).write_bytes(self.statistics)
            placed["statistics_digest"] = file_digest(folder / _STATISTICS)
        (folder / MANIFEST).write_text(json.dumps(self.manifest.plain() | placed, indent=1))

    def _place_weights(self, weights: str, folder: Path) -> str:
        if is_published(weights):
            return weights
        self.detector()  # a training run may have written over the file since it was loaded
        if (path := locate_weights(weights)).is_file():
            return Path(shutil.copyfile(path, folder / f"{_WEIGHTS}{path.suffix}")).name
        (folder / _WEIGHTS).mkdir()
        for name in MODEL_FILES:
            shutil.copyfile(path / name, folder / _WEIGHTS / name)
        return _WEIGHTS
