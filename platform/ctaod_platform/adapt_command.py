"""The `ctaod adapt` line that runs a trial's setting on the user's own images."""

import json
import shlex
from collections.abc import Callable, Sequence
from typing import Any

from ctaod_platform.specs import DatasetSpec
from ctaod_platform.stages.trials import Trial
from ctaod_platform.store import Store


def adapt_command(
    trial: Trial, sources: Sequence[DatasetSpec], locate: Callable[[str], str], store: Store
) -> str:
    """The command takes one source: the first that is on disk."""
    given = trial.model.given
    words = ["ctaod", "adapt", "--detector", given.weights if given else store.uri(trial.model.file)]
    # A preset has become its values by now, and would override those that equal our defaults.
    values = trial.settings.model_dump(mode="json", exclude_defaults=True, exclude={"preset"})
    values |= trial.run.model_dump(mode="json", exclude_defaults=True)
    values |= {"classes": given.classes} if given and given.classes else {}
    values |= {"seed": trial.seed} if trial.seed and trial.method != "direct" else {}
    if trial.statistics:
        source = next((each for each in sources if each.path), None)
        words += [
            "--source",
            locate(str(source.path)) if source else "SOURCE_DATASET",
        ]
        own = (
            source.model_dump(mode="json", exclude_defaults=True, exclude={"path", "repeat"})
            if source
            else {}
        )
        own |= {"images": locate(own["images"])} if "images" in own else {}
        values |= {f"source.{name}": value for name, value in own.items()}
    words += ["--target", "YOUR_IMAGES", "--method", trial.method, *["--set"] * bool(values)]
    line = shlex.join([*words, *(f"{name}={_yaml(value)}" for name, value in values.items())])
    has_others = trial.statistics and len(sources) > 1
    return f"{line}  # the trial took its statistics from {len(sources)} sources" if has_others else line


def _yaml(value: Any) -> str:
    return value if isinstance(value, str) and value.replace("-", "").isalpha() else json.dumps(value)
