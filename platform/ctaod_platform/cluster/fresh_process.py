"""Running work in a process of its own, so that its resident memory owes nothing to earlier work.

A long-lived process keeps oneDNN's kernels for every shape that it has met, and a fragmented heap.
"""

import multiprocessing
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any, Literal, NamedTuple

import torch

from ctaod_platform.failures import Lost, Unavailable, cause_of
from ctaod_platform.stages.sharing import Report

# Imported once by the fork server, so that a new process is ready in milliseconds.
_PRELOADED = ["ctaod_platform.cluster.preloaded"]


class Ending(NamedTuple):
    kind: Literal["done", "failed", "died", "lost"]  # `lost`: a stage that it needs must be built again
    cause: str = ""


def ending_of(work: Callable[[Report], object], threads: int, report: Report) -> Ending:
    """Does the work."""
    torch.set_num_threads(threads)
    try:
        work(report)
    except Exception as error:
        traceback.print_exc()
        kind: Any = {Lost: "lost", Unavailable: "died"}.get(type(error), "failed")
        return Ending(kind, cause_of(error))
    return Ending("done")


def ending_in_fresh_process(work: Callable[[Report], object], threads: int, report: Report) -> Ending:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(work, threads, sender))
    # A new process would first run this one's main module again, and with that import all of Ray.
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        process.start()
    finally:
        sys.modules["__main__"] = main
    sender.close()
    try:
        while not isinstance(message := receiver.recv(), Ending):
            report(message)
        return message
    except (EOFError, ConnectionError):
        return Ending("died")
    finally:
        receiver.close()  # work that is still running then ends at its next report
        process.join()


def _serve(work: Callable[[Report], object], threads: int, sender: Connection) -> None:
    sender.send(ending_of(work, threads, sender.send))
