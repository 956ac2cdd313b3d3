"""Reading weight files, and writing our own: safetensors, with the settings and classes in the header."""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from ctaod_core.detectors.pyramid_detector import PyramidDetector, build_detector, settings_type_of
from ctaod_core.errors import InputError
from ctaod_core.settings import parse_settings

FORMAT_VERSION = 1
_HEADER_KEY = "ctaod"
# For the user to run. detectron2's model zoo pickles NumPy arrays.
_CONVERT_PICKLE = (
    "import pickle, sys, torch; model = pickle.load(open(sys.argv[1], 'rb'), encoding='latin1')['model']; "
    "torch.save({name: torch.as_tensor(array) for name, array in model.items()}, sys.argv[2])"
)


def detector_bytes(detector: PyramidDetector) -> bytes:
    header = {
        "version": FORMAT_VERSION,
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


def read_torch_file(path: Path) -> Mapping[str, Tensor]:
    try:
        # torchvision's training script saves its command-line arguments beside the weights.
        with torch.serialization.safe_globals([argparse.Namespace]):
            state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # the unpickler raises whatever the broken file provokes
        advice = (
            f'if you trust it, convert it: python -c "{_CONVERT_PICKLE}" model.pkl model.pth'
            if path.suffix == ".pkl"
            else "save the model with torch.save(model.state_dict(), path)"
        )
        raise InputError(
            f"{path}: not a checkpoint that can be read without running its code ({type(error).__name__}); "
            + advice
        ) from error
    for wrapper in ("model", "state_dict", "model_state_dict"):
        if isinstance(state, Mapping) and wrapper in state:
            state = state[wrapper]
    if not isinstance(state, Mapping) or not all(isinstance(value, Tensor) for value in state.values()):
        raise InputError(f"{path}: holds no state dict")
    return state


def restore_detector(weights: Mapping[str, Tensor], header_text: str, origin: str) -> PyramidDetector:
    header = json.loads(header_text)
    if header["version"] > FORMAT_VERSION:
        raise InputError(f"{origin}: written by a newer ctaod (format {header['version']}); upgrade ctaod")
    settings = parse_settings(settings_type_of(header["settings"]), header["settings"], origin)
    detector = build_detector(settings, header["classes"])
    load_strictly(detector, weights, origin)
    return detector


def load_strictly(detector: PyramidDetector, weights: Mapping[str, Tensor], origin: str) -> None:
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
