"""Model files from the Hugging Face Hub. A cached model costs no request."""

from pathlib import Path

from ctaod_core.errors import InputError

MODEL_FILES = ("config.json", "model.safetensors")


def hub_folder(repository: str) -> Path:
    """The local folder with a model's config and safetensors weights, downloaded if need be."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        paths = []
        for name in MODEL_FILES:
            cached = try_to_load_from_cache(repository, name)
            paths.append(cached if isinstance(cached, str) else hf_hub_download(repository, name))
    except Exception as error:  # The hub client raises its own, its HTTP library's and the system's errors.
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f"'{repository}' is not a local path, and the Hugging Face Hub gave no model with "
            f"safetensors weights under that name: {cause}"
        ) from error
    return Path(paths[0]).parent
