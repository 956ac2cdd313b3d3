"""Standard output carries the result and nothing else. Progress and notes go to standard error."""

import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from tqdm import tqdm

from ctaod_dashboards.tables import printable

_LOG_INTERVAL_SECONDS = 15
_CREDENTIALS = re.compile(r"(?<=://)(?:[^/\s]*|[^/@:\s]*:[^@\s]*)@")  # a secret may hold a slash


def without_credentials(text: str) -> str:
    return _CREDENTIALS.sub("", text)


def note(message: str) -> None:
    tqdm.write(printable(without_credentials(message)), file=sys.stderr)


class _Lines(io.StringIO):
    """Turns a bar's redrawing into whole lines, for job logs."""

    def write(self, text: str) -> int:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)
        return len(text)


def progress(description: str, total: int, unit: str) -> "tqdm[NoReturn]":
    in_terminal = sys.stderr.isatty()
    layout = ["{desc}: {percentage:3.0f}%", "{bar}" * in_terminal, "{n_fmt}/{total_fmt}", unit]
    return tqdm(
        desc=description,
        total=total,
        file=sys.stderr if in_terminal else _Lines(),
        bar_format=" ".join(filter(None, layout)) + " [{elapsed}<{remaining}{postfix}]",
        mininterval=0.2 if in_terminal else _LOG_INTERVAL_SECONDS,
        maxinterval=10 * _LOG_INTERVAL_SECONDS,
        miniters=0,
        smoothing=0.1,
        delay=1,
    )


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """At the level of file descriptors, since Ray and other libraries print from child processes too."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
