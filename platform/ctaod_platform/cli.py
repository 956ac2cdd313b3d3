"""The `ctaod` command. Exit status: 0, 1 if a trial or a service failed, 2 for bad input, 128 + a signal."""

import argparse
import importlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ctaod_core.adaptation import DEFAULT_METHOD
from ctaod_core.errors import InputError
from ctaod_dashboards.tables import printable
from ctaod_platform.commands import Outcome
from ctaod_platform.console import note, stdout_to_stderr
from ctaod_platform.failures import Lost, Unavailable
from ctaod_platform.stopping import exit_status, stoppable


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
        prog="ctaod", description="Test-time adaptation and domain generalization for object detectors."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    run = commands.add_parser("run", parents=[settings], help="run a job on Ray")
    run.add_argument("job", help="from `ctaod list jobs`")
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
    adapt.add_argument(
        "--source", metavar="PATH", help="images like the training data; only alignment needs labels"
    )
    adapt.add_argument(
        "--target", required=True, metavar="PATH", help="a dataset, a folder of images or a video"
    )
    adapt.add_argument(
        "--domains",
        default="clean",
        help="corruptions in order, such as fog,clean, or one of `ctaod list streams` (default: clean)",
    )
    adapt.add_argument(
        "--method",
        default=DEFAULT_METHOD,
        metavar="NAME",
        help="from `ctaod list methods` (default: %(default)s)",
    )
    adapt.add_argument("--limit", type=int, metavar="N", help="only the first N images of each domain")
    adapt.add_argument("--short-side", type=int, metavar="PX", help="default: the detector's own")

    adapt.add_argument(
        "--output",
        type=Path,
        metavar="FOLDER",
        help="write each domain's detections and, without labels, a video",
    )

    dataset = argparse.ArgumentParser(add_help=False, parents=[as_json])
    dataset.add_argument("--format", metavar="NAME", help="from `ctaod list formats` (default: recognised)")
    dataset.add_argument("--images", metavar="PATH", help="the image folder, where the layout does not tell")
    inspect = commands.add_parser("inspect", parents=[dataset], help="show what a dataset holds")
    inspect.add_argument("path", help="a dataset's root or annotation file; its images may be absent")
    inspect.add_argument("--split", help="only this split (default: all that is there)")
    inspect.add_argument("--sheet", type=Path, metavar="FILE.png", help="draw a contact sheet with boxes")
    inspect.add_argument("--all-images", action="store_true", help="open every image, not a sample")

    score = commands.add_parser("score", parents=[dataset], help="score detections as the official tools do")
    score.add_argument("truth", help="a dataset's root or annotation file")
    score.add_argument("detections", type=Path, help="a COCO results file, or CrowdHuman's .odgt")
    score.add_argument("--metric", choices=["coco", "miss-rate", "voc"], default="coco", type=str.lower)
    score.add_argument(
        "--rules", help="miss-rate: citypersons (default), caltech, crowdhuman or ecp; coco: wider-pedestrian"
    )
    score.add_argument("--split", default="val")
    score.add_argument(
        "--class", dest="class_name", metavar="NAME", help="for the miss rate (default: person)"
    )
    score.add_argument(
        "--class-map", metavar="NAME_OR_FILE", help="from `ctaod list class-maps`, or your own"
    )
    score.add_argument(
        "--category-ids",
        choices=["truth", "index", "coco91", "coco80"],
        default="truth",
        help="the detections' ids are the truth's own (default), count its classes from 0, or are COCO's",
    )
    score.add_argument(
        "--image-ids",
        choices=["truth", "position"],
        default="truth",
        help="the detections' ids are the truth's ids or file names (default), or count its images from 1",
    )

    download = commands.add_parser(
        "download", parents=[as_json], help="download COCO val2017 and a source sample"
    )
    download.add_argument("dataset", choices=["coco"], type=str.lower)
    download.add_argument("--to", type=Path, metavar="FOLDER", help="default: coco in CTAOD_DATA, else here")
    download.add_argument(
        "--source-images", type=int, default=2000, metavar="N", help="of train2017 (default: 2000)"
    )
    download.add_argument("--mirror", default="http://images.cocodataset.org", metavar="URL")

    listing = commands.add_parser("list", parents=[as_json], help="list the names that can be used")
    listing.add_argument(
        "kind",
        help="detectors, architectures, methods, objectives, formats, streams, splits, class-maps, "
        "backbones, corruptions or jobs",
    )
    budget = argparse.ArgumentParser(add_help=False, parents=[store, as_json])
    budget.add_argument("--min-fps", type=float, metavar="N", help="take the best setting that is this fast")
    budget.add_argument(
        "--max-updates", metavar="P", help="the best that updates on at most this share: 10%% or 0.1"
    )
    export = commands.add_parser(
        "export",
        parents=[budget],
        help="write a study's chosen trial as a bundle, and log it as an MLflow model",
    )
    export.add_argument("study", nargs="?", metavar="STUDY", help="a name or id (default: the latest)")
    export.add_argument("--trial", metavar="ID", help="in place of the chosen one")
    export.add_argument("--output", type=Path, required=True, metavar="FOLDER", help="a new one")
    report = commands.add_parser(
        "report", parents=[budget], help="write a study's HTML report, also while it runs"
    )
    which = report.add_mutually_exclusive_group()
    which.add_argument(
        "studies", nargs="*", default=[], metavar="STUDY", help="names or ids (default: the latest)"
    )
    which.add_argument("--all", action="store_true", help="every study in the store")
    report.add_argument("--output", metavar="FILE.html", help="default: in the store")
    commands.add_parser("ui", parents=[store], help="serve MLflow on loopback").add_argument(
        "--port", type=int, default=5000
    )
    head = commands.add_parser("head", help="start a local Ray head for `ray job submit`, on loopback")
    head.add_argument("--port", type=int, default=8265)

    doctor = commands.add_parser(
        "doctor",
        parents=[store, as_json],
        help="check the cluster, GPUs, store, MLflow and data from each node",
    )
    doctor.add_argument(
        "paths", nargs="*", metavar="PATH", help="datasets, from CTAOD_DATA (default: itself)"
    )
    doctor.add_argument(
        "--wait",
        type=float,
        default=900,
        metavar="SECONDS",
        help="for the autoscaler's first node (default: 900)",
    )
    commands.add_parser(
        "track", parents=[store, as_json], help="rebuild or mend MLflow's runs from the store"
    )
    cache = commands.add_parser("cache", help="list, verify or prune the store's files")
    actions = cache.add_subparsers(dest="action", required=True)
    listed = actions.add_parser(
        "list", parents=[store, as_json], help="each kind's size, or some kinds' files"
    )
    actions.add_parser(
        "verify", parents=[store, as_json], help="check every file, and set damaged ones aside"
    )
    prune = actions.add_parser("prune", parents=[store, as_json], help="delete what a job can build again")
    for action in (listed, prune):
        action.add_argument("kinds", nargs="*", metavar="KIND", help="such as shards (default: all)")
    prune.add_argument("--older-than", type=float, default=7, metavar="DAYS", help="default: 7")
    prune.add_argument("--dry-run", action="store_true", help="only show what would go")
    return parser


def _execute(arguments: argparse.Namespace) -> Outcome:
    # Imported on use: `--help` needs no PyTorch, and `adapt` no Ray.
    command, rebuilt = importlib.import_module(f"ctaod_platform.commands.{arguments.command}"), set()
    while True:
        try:
            outcome: Outcome = command.execute(arguments)
            return outcome
        except Lost as error:  # Starting again builds whatever the store lacks, and nothing else.
            if str(error) in rebuilt or arguments.command not in ("run", "adapt"):
                raise Unavailable(f"{error}; run the study's job again") from None
            rebuilt.add(str(error))
            note(f"{error}; building it again")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        with stoppable(), stdout_to_stderr():
            outcome = _execute(arguments)
    except InputError as error:
        note(f"error: {error}")
        return 2
    except Unavailable as error:
        note(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        note("Stopped. Finished work is in the store; the same command continues from there.")
        return exit_status()
    sys.stdout.write(
        json.dumps(outcome.value, allow_nan=False) + "\n"
        if getattr(arguments, "json", False)
        else printable(outcome.text)
    )
    return int(outcome.status)
