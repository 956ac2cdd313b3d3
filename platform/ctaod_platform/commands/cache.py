"""`ctaod cache list|verify|prune`."""

import argparse
import math
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pyarrow.fs import FileInfo

from ctaod_core.errors import InputError, unknown_name
from ctaod_dashboards.tables import table
from ctaod_platform.commands import Outcome
from ctaod_platform.console import progress
from ctaod_platform.failures import Lost
from ctaod_platform.store import DAMAGED, FORMAT_FILE, Store

_UNFINISHED = "unfinished"
# All else is a result, or is needed to find, report or export one.
_PRUNABLE = ("annotations", "indexes", "shards", "draws", "reports", DAMAGED, _UNFINISHED)
_KINDS = (*_PRUNABLE, "scenes", "statistics", "models", "trials", "truth", "studies")
_VERIFYING_THREADS = 4  # each holds a file

Files = Mapping[str, FileInfo]


def execute(arguments: argparse.Namespace) -> Outcome:
    if not (store := Store(arguments.store, read_only=True)).exists(FORMAT_FILE):
        raise InputError(f"{store.uri()}: there is no store here; name one with --store")
    kinds = [kind.lower() for kind in getattr(arguments, "kinds", ())]
    for kind in set(kinds) - set(_KINDS):
        raise unknown_name("kind", kind, _KINDS)
    if arguments.action == "verify":
        return _verify(Store(arguments.store), _files(store, set(_KINDS) - {DAMAGED}))
    if arguments.action == "prune":
        return _prune(Store(arguments.store, read_only=arguments.dry_run), kinds, arguments)
    return _listed(_files(store, kinds)) if kinds else _summed(_files(store, _KINDS))


def _kind_of(name: str) -> str:
    """What a killed process was writing, and checkpoints, are unfinished."""
    return _UNFINISHED if name.endswith((".partial", "/checkpoint.safetensors")) else name.partition("/")[0]


def _files(store: Store, kinds: Collection[str]) -> Files:
    folders = [kind for kind in _KINDS if kind in kinds or _UNFINISHED in kinds]
    found = {name: info for folder in folders for name, info in store.files_under(folder).items()}
    return {name: found[name] for name in sorted(found) if _kind_of(name) in kinds}


def _days_old(info: FileInfo) -> float:
    return float(max(time.time() - info.mtime_ns / 1e9, 0) / 86400)


def _summed(files: Files, heading: str = "") -> Outcome:
    sizes = defaultdict(list)
    for name, info in files.items():
        sizes[_kind_of(name)].append(info.size)
    rows: list[dict[str, Any]] = [
        {"kind": kind, "files": len(own), "bytes": sum(own), "prunable": kind in _PRUNABLE}
        for kind, own in sizes.items()
    ]
    cells = [
        [row["kind"], str(row["files"]), f"{row['bytes'] / 1e6:.1f}", "yes" if row["prunable"] else "no"]
        for row in rows
    ]
    return Outcome(rows, heading + (table(["Kind", "Files", "MB", "Prunable"], cells) + "\n") * bool(rows))


def _listed(files: Files) -> Outcome:
    rows = [{"name": name, "bytes": info.size, "days_old": _days_old(info)} for name, info in files.items()]
    cells = [[row["name"], f"{row['bytes'] / 1e6:.2f}", f"{row['days_old']:.1f}"] for row in rows]
    return Outcome(rows, table(["File", "MB", "Days old"], cells) + "\n")


def _verify(store: Store, files: Files) -> Outcome:
    def fault_of(name: str) -> str:
        try:
            store.read(name)
        except Lost as error:
            # A running job deletes checkpoints, and a trial's result goes aside with its damaged part.
            return f"{error}; it is set aside, and a job will build it again" * str(error).endswith("damaged")
        except InputError as error:
            return str(error)
        return ""

    names = [name for name in files if not name.endswith(".partial")]
    faults: dict[str, str] = {}
    with ThreadPoolExecutor(_VERIFYING_THREADS) as pool, progress("Verifying", len(names), "files") as bar:
        for name, fault in zip(names, pool.map(fault_of, names), strict=True):
            faults |= {name: fault} if fault else {}
            bar.update()
    text = "\n".join([*faults.values(), f"{len(names)} files, {len(faults)} damaged\n"])
    return Outcome({"files": len(names), "damaged": list(faults)}, text, bool(faults))


def _prune(store: Store, kinds: Collection[str], arguments: argparse.Namespace) -> Outcome:
    for kind in set(kinds) - set(_PRUNABLE):
        raise InputError(
            f"results need {kind}, so they are never pruned; choose from: {', '.join(_PRUNABLE)}"
        )
    if not 0 <= (days := arguments.older_than) < math.inf:
        raise InputError(f"--older-than {days:g}: give a number of days, from 0")
    old = {name: info for name, info in _files(store, kinds or _PRUNABLE).items() if _days_old(info) >= days}
    for name in old:
        store.delete(name)
    verb = "Would delete" if arguments.dry_run else "Deleted"
    return _summed(old, f"{verb} {len(old)} files that were written {days:g} or more days ago\n")
