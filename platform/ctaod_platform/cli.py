"""The `ctaod` command. Exit status: 0, 1 if a trial failed, 2 for bad input."""

import argparse
import importlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ctaod_core.errors import InputError
from ctaod_platform.console import note, stdout_to_stderr


def _parser() -> argparse.ArgumentParser:
    store = argparse.ArgumentParser(add_help=False)
    store.add_argument(
        "--store",
        metavar="URI",
        help="a folder or s3:// URI (default: CTAOD_STORE, else your data directory)",
    )
    as_json = argparse.ArgumentParser(add_help=False)
    as_json.add_argument("--json", action="store_true", help="print the result as one JSON value")
    settings = argparse.ArgumentParser(add_help=False, parents=[store, as_json])
    settings.add_argument(
        "--set",
        action="extend",
        nargs="+",
        default=[],
        metavar="KEY=VALUE",
        help="change a setting; may be repeated",
    )

    parser = argparse.ArgumentParser(
        prog="ctaod", description="Continual test-time adaptation for object detectors."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    run = commands.add_parser("run", parents=[settings], help="run a job on Ray")
    run.add_argument("job", help="sweep_skip or train_source")
    run.add_argument("--config", type=Path, metavar="FILE", help="a YAML config (default: synthetic scenes)")
    run.add_argument("--dry-run", action="store_true", help="check the input and show what would be built")

    adapt = commands.add_parser(
        "adapt", parents=[settings], help="run one method over one stream, without Ray"
    )
    adapt.add_argument(
        "--detector",
        required=True,
        metavar="ID_OR_PATH",
        help="a name from `ctaod list detectors`, or weights",
    )
    adapt.add_argument("--source", metavar="PATH", help="labelled source images, for every method but direct")
    adapt.add_argument("--target", required=True, metavar="PATH", help="the dataset to adapt on and to score")
    adapt.add_argument(
        "--domains",
        default="clean",
        help="corruptions in order, such as fog,clean, or coco-c (default: clean)",
    )
    adapt.add_argument(
        "--method", default="align", metavar="NAME", help="from `ctaod list methods` (default: align)"
    )
    adapt.add_argument("--limit", type=int, metavar="N", help="only the first N images of each domain")
    adapt.add_argument("--short-side", type=int, metavar="PX", help="default: the detector's own")

    listing = commands.add_parser("list", parents=[as_json], help="list the names that can be used")
    listing.add_argument("kind", help="detectors, backbones, methods, formats, streams, corruptions or jobs")
    commands.add_parser("ui", parents=[store], help="serve MLflow on loopback").add_argument(
        "--port", type=int, default=5000
    )
    head = commands.add_parser("head", help="start a local Ray head for `ray job submit`, on loopback")
    head.add_argument("--port", type=int, default=8265)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        with stdout_to_stderr():
            # Imported on use: `--help` needs no PyTorch, and `adapt` no Ray.
            outcome = importlib.import_module(f"ctaod_platform.commands.{arguments.command}").execute(
                arguments
            )
    except InputError as error:
        note(f"error: {error}")
        return 2
    except KeyboardInterrupt:
        note("Stopped. Finished work is in the store; the same command continues from there.")
        return 130
    sys.stdout.write(
        json.dumps(outcome.value, allow_nan=False) + "\n"
        if getattr(arguments, "json", False)
        else outcome.text
    )
    return int(outcome.status)
