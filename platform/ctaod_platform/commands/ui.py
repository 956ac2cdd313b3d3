"""`ctaod ui`."""

import argparse

from ctaod_platform.commands import Outcome
from ctaod_platform.store import Store
from ctaod_platform.tracking import serve_ui


def execute(arguments: argparse.Namespace) -> Outcome:
    serve_ui(Store(arguments.store, read_only=True), arguments.port)
    return Outcome(None, "")
