"""Finding a detector by name or path, and loading it. There is no way to get one with missing weights."""

import re
from collections.abc import Sequence
from pathlib import Path

from ctaod_core.detectors.base import Detector
from ctaod_core.detectors.checkpoints import read_safetensors, read_torch_file, restore_detector
from ctaod_core.detectors.detectron2_import import import_detectron2, is_detectron2
from ctaod_core.detectors.detr import load_detr
from ctaod_core.detectors.torchvision_import import NAMED_WEIGHTS, import_torchvision, named_weights_file
from ctaod_core.errors import InputError, unknown_name
from ctaod_core.hashing import content_key, file_digest
from ctaod_core.hub import MODEL_FILES, hub_folder

NAMED_DETECTORS = ("facebook/detr-resnet-50", "fasterrcnn_resnet50_fpn", "fasterrcnn_resnet50_fpn_v2")
_FILE_SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".pkl", ".safetensors")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


def is_published(name: str) -> bool:
    """Whether it means the same on any machine."""
    path = Path(name).expanduser()
    is_hub_id = path.suffix not in _FILE_SUFFIXES and bool(_HUB_ID.fullmatch(name))
    return not path.exists() and (name in NAMED_WEIGHTS or is_hub_id)


def locate_weights(name: str | Path) -> Path:
    """A checkpoint file or a transformers folder on this machine, downloaded if need be."""
    name, path = str(name), Path(name).expanduser()
    if name and path.exists():
        return path.absolute()
    if is_published(name):
        return named_weights_file(name) if name in NAMED_WEIGHTS else hub_folder(name)
    if path.suffix in _FILE_SUFFIXES or "/" in name:
        raise InputError(f"{name}: no such weights file or folder")
    raise unknown_name("detector", name, NAMED_DETECTORS)


def weights_key(path: Path) -> str:
    """A hash of the content of what `locate_weights` found."""
    files = [path / name for name in MODEL_FILES] if path.is_dir() else [path]
    return content_key([file_digest(file) for file in files])


def load_detector(name: str | Path, classes: Sequence[str] | None = None) -> Detector:
    """`classes` names the labels, background left out, where the checkpoint does not."""
    path = locate_weights(name)
    detector: Detector
    if path.is_dir():
        for file in MODEL_FILES:
            if not (path / file).is_file():
                raise InputError(f"{path}: this model folder has no {file}")
        detector = load_detr(path)
    else:
        weights, header = (
            read_safetensors(path) if path.suffix == ".safetensors" else (read_torch_file(path), None)
        )
        if header is None and is_detectron2(weights):
            return import_detectron2(weights, str(path), classes)
        if header is None:
            return import_torchvision(weights, str(path), classes, file_digest(path))
        detector = restore_detector(weights, header, str(path))
    return detector.named(classes, str(name))
