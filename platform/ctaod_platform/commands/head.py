"""`ctaod head`."""

import argparse
import os
import sys
from contextlib import suppress
from pathlib import Path

from ctaod_platform.commands import Outcome


def execute(arguments: argparse.Namespace) -> Outcome:
    os.environ.pop("RAY_ADDRESS", None)  # before Ray is imported: this head is always local
    # A job's bare `python` is then this environment's, whether or not it is activated.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    from ctaod_platform.cluster.local import serve_head

    with suppress(KeyboardInterrupt):
        serve_head(arguments.port)
    return Outcome(None, "")
