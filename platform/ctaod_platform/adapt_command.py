"""The `ctaod adapt` line that runs a trial's setting on the user's own images."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ctaod_platform.specs import DatasetSpec
from ctaod_platform.stages.trials import Trial
from ctaod_platform.store import Store


def adapt_command(trial: Trial, sources: Sequence[DatasetSpec], data_root: Path, store: Store) -> str:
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
            str(data_root / Path(str(source.path)).expanduser()) if source else "SOURCE_DATASET",
        ]
        own = (
            source.model_dump(mode="json", exclude_defaults=True, exclude={"path", "repeat"})
            if source
            else {}
        )
        own |= {"images": str(data_root / Path(own["images"]).expanduser())} if "images" in own else {}
        values |= {f"source.{name}": value for name, value in own.items()}
    words += ["--target", "YOUR_IMAGES", "--method", trial.method, *["--set"] * bool(values)]
    cautions = ["copy the model to this machine first"] * (not given and not store.is_local)
    cautions += [f"the trial took its statistics from {len(sources)} sources"] * bool(
        trial.statistics and len(sources) > 1
    )
    line = shlex.join([*words, *(f"{name}={_yaml(value)}" for name, value in values.items())])
    return f"{line}  # {'; '.join(cautions)}" if cautions else line


def _yaml(value: Any) -> str:
    return value if isinstance(value, str) and value.replace("-", "").isalpha() else json.dumps(value)
