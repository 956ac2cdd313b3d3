"""Runs a job with the code that lies beside this script.

`ray job submit --working-dir .` would otherwise take the library from the upload and the platform from
the installed copy.
"""

import sys
from pathlib import Path


def run_job(name: str) -> int:
    root = Path(__file__).resolve().parents[1]
    sys.path[:0] = [
        str(folder) for folder in (root, root / "platform", root / "dashboards") if folder.is_dir()
    ]
    from ctaod_platform.cli import main

    return main(["run", name, *sys.argv[1:]])
