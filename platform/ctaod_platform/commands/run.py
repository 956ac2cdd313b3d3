"""`ctaod run JOB`."""

import argparse
import os
from pathlib import Path
from typing import Any, TypeGuard

from ctaod_core.errors import InputError
from ctaod_core.settings import parse_settings
from ctaod_platform.cluster.connection import Cluster
from ctaod_platform.commands import Outcome
from ctaod_platform.config import apply_overrides, read_config
from ctaod_platform.jobs import JOBS
from ctaod_platform.store import Store


def execute(arguments: argparse.Namespace) -> Outcome:
    job = JOBS[arguments.job.removesuffix(".py")]()
    values = study_config(arguments.config) if arguments.config else job.default_config()
    origin = " with ".join(filter(None, [str(arguments.config or ""), "--set" if arguments.set else ""]))
    values = _with_named_configs(apply_overrides(values, arguments.set), Path())
    spec = parse_settings(job.spec_type, values, origin)

    _require_lasting(arguments.store or os.environ.get("CTAOD_STORE"))
    store = Store(arguments.store, read_only=arguments.dry_run)
    with Cluster(spec.resources, store) as cluster:
        for batch_size in spec.training_batches():
            cluster.capacity.training(batch_size)
        summary, text = job.run(spec, store, cluster, dry=arguments.dry_run)
    return Outcome(summary, text, int(any(trial["status"] == "failed" for trial in summary["trials"])))


def study_config(path: Path) -> dict[str, Any]:
    """A `detector` that names another config stands for that one's detector, and a sweep for all of it."""
    values = {
        "name": "".join(letter if letter.isalnum() else "-" for letter in path.stem).strip("-"),
        **read_config(path),
    }
    return _with_named_configs(values, path.parent)


def _is_config(value: Any) -> TypeGuard[str]:
    return isinstance(value, str) and value.lower().endswith((".yaml", ".yml"))


def _with_named_configs(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    sweeps = values.get("sweeps")
    for kind, sweep in sweeps.items() if isinstance(sweeps, dict) else ():
        if _is_config(sweep):
            values["sweeps"][kind] = _with_named_detectors(
                read_config(folder / sweep), (folder / sweep).parent
            )
        elif isinstance(sweep, dict):
            _with_named_detectors(sweep, folder)
    return _with_named_detectors(values, folder)


def _with_named_detectors(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    streams = [
        each for key in ("streams", "validation") if isinstance(values.get(key), list) for each in values[key]
    ]
    for holder in (values, *streams):
        detector = holder.get("detector") if isinstance(holder, dict) else None
        if _is_config(detector):
            holder["detector"] = read_config(folder / detector).get("detector")
            if holder["detector"] is None:
                raise InputError(f"{folder / detector}: this config has no `detector` to take")
    return values


def _require_lasting(location: str | None) -> None:
    if (
        location
        and "://" not in location
        and "working_dir_files" in Path(location).expanduser().absolute().parts
    ):
        raise InputError(
            f"{location}: this store would lie in the job's uploaded folder, which Ray deletes; "
            "give an absolute path"
        )
