"""Running work in a process of its own, so that its resident memory owes nothing to earlier work.

A long-lived process keeps oneDNN's kernels for every shape that it has met, and a fragmented heap.
"""

import multiprocessing
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from types import ModuleType

import torch

from ctaod_core.errors import InputError
from ctaod_platform.stages.sharing import Report

# Imported once by the fork server, so that a new process is ready in milliseconds.
_PRELOADED = ["ctaod_platform.cluster.preloaded"]


def failure_of(work: Callable[[Report], object], threads: int, report: Report) -> str:
    """Does the work, and returns why it failed, or nothing."""
    torch.set_num_threads(threads)
    try:
        work(report)
    except Exception as error:
        traceback.print_exc()
        return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    return ""


def failure_in_fresh_process(work: Callable[[Report], object], threads: int, report: Report) -> str:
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
        while not isinstance(message := receiver.recv(), str):
            report(message)
        return message
    except EOFError:
        return "its process was killed, perhaps for lack of memory"
    finally:
        receiver.close()  # work that is still running then ends at its next report
        process.join()


def _serve(work: Callable[[Report], object], threads: int, sender: Connection) -> None:
    sender.send(failure_of(work, threads, sender.send))
