"""Our own detector files: safetensors, with the settings and classes in the header."""

import json
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from torch import Tensor

from ctaod_core.detectors.faster_rcnn import FasterRcnn, FasterRcnnSettings
from ctaod_core.errors import InputError
from ctaod_core.settings import parse_settings

FORMAT_VERSION = 1
_HEADER_KEY = "ctaod"


def detector_bytes(detector: FasterRcnn) -> bytes:
    header = {
        "version": FORMAT_VERSION,
        "architecture": "faster-rcnn",
        "settings": detector.settings.plain(),
        "classes": detector.classes,
    }
    weights = {name: tensor.cpu().contiguous() for name, tensor in detector.state_dict().items()}
    return safetensors.torch.save(weights, {_HEADER_KEY: json.dumps(header)})


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], str | None]:
    """The tensors, and our header if the file is one of ours."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            names, header = file.keys(), (file.metadata() or {}).get(_HEADER_KEY)
            return {name: file.get_tensor(name) for name in names}, header
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path}: not a readable safetensors file: {error}") from error


def restore_detector(weights: Mapping[str, Tensor], header_text: str, origin: str) -> FasterRcnn:
    header = json.loads(header_text)
    if header["version"] > FORMAT_VERSION:
        raise InputError(f"{origin}: written by a newer ctaod (format {header['version']}); upgrade ctaod")
    detector = FasterRcnn(parse_settings(FasterRcnnSettings, header["settings"], origin), header["classes"])
    load_strictly(detector, weights, origin)
    return detector


def load_strictly(detector: FasterRcnn, weights: Mapping[str, Tensor], origin: str) -> None:
    """Every weight must be present, used, finite and of the right shape."""
    expected, given = (
        {name: tensor for name, tensor in state.items() if not name.endswith("num_batches_tracked")}
        for state in (detector.state_dict(), weights)
    )
    shared = expected.keys() & given.keys()
    problems = {
        "missing": expected.keys() - shared,
        "not part of this detector": given.keys() - shared,
        "of the wrong shape": {name for name in shared if given[name].shape != expected[name].shape},
        "not finite": {name for name in shared if not given[name].isfinite().all()},
    }
    for problem, names in problems.items():
        if names:
            raise InputError(f"{origin}: {len(names)} weights are {problem}, such as {min(names)}")
    detector.load_state_dict(given, strict=False)
