"""Timing whole commands, from the start of their process."""

import json
import subprocess
import sys
import time
from typing import Any


def timed_run(*arguments: object) -> tuple[float, str]:
    """Python with these arguments: its seconds and its standard output."""
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-4000:])
    return time.perf_counter() - started, done.stdout


def ctaod(*arguments: object) -> tuple[float, Any]:
    seconds, output = timed_run("-m", "ctaod_platform", *arguments, "--json")
    return seconds, json.loads(output)
