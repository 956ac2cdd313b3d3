"""`ctaod report`: one HTML page of one or several stored studies, finished or not."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ctaod_core.data.files import reading
from ctaod_core.errors import InputError, unknown_name
from ctaod_core.hashing import content_key
from ctaod_dashboards.choice import Budget
from ctaod_dashboards.overview import render_overview
from ctaod_dashboards.page import render_page
from ctaod_dashboards.view import StudyView
from ctaod_platform.commands import Outcome
from ctaod_platform.console import note
from ctaod_platform.records import StoreRecords, read_summary, require_studies, study_file
from ctaod_platform.store import Store

_SHORTEST_ID = 4


def execute(arguments: argparse.Namespace) -> Outcome:
    budget = budget_of(arguments)
    known = require_studies(store := Store(arguments.store, read_only=True))
    wanted = known if arguments.all else [study_named(name, known) for name in arguments.studies] or known[:1]
    summaries: dict[str, Any] = {}
    chain = []
    for summary in (read_summary(store, each["id"]) for each in wanted):
        chain += summary.get("chain", [])
        summaries |= (
            {own: read_summary(store, own) for own in summary["parts"]}
            if "parts" in summary
            else {summary["id"]: summary}
        )
    store = Store(arguments.store, read_only=bool(arguments.output))
    views = [StudyView(summary, StoreRecords(store), budget) for summary in summaries.values()]
    title = wanted[0]["name"] if len(wanted) == 1 else f"{len(views)} studies"
    page = render_page(title, views, chain).encode()
    if arguments.output:
        with reading(path := Path(arguments.output).absolute()):
            path.write_bytes(page)
        report = str(path)
    else:  # the job's own report is replaced only by its like
        is_own = (
            len(wanted) == 1
            and budget == Budget()
            and not any(each["running"] for each in summaries.values())
        )
        name = (
            study_file(wanted[0]["id"], "report.html")
            if is_own
            else f"reports/{content_key([*summaries], budget)}.html"
        )
        store.write(name, page)
        report = store.uri(name)
    note(f"Report: {report}\n")
    return Outcome(
        {"report": report, "studies": [_about(view) for view in views]}, render_overview(title, views, chain)
    )


def _about(view: StudyView) -> dict[str, Any]:
    answers = [
        {
            "split": each.subject or None,
            "setting": each.setting,
            "command": each.command,
            "trials": [trial["id"] for trial in each.trials],
        }
        for each in view.answers
    ]
    return {
        **{name: view.summary[name] for name in ("id", "name", "running")},
        "recommended": answers,
        "note": view.state,
    }


def budget_of(arguments: argparse.Namespace) -> Budget:
    return Budget(_frame_rate(arguments.min_fps), _share(arguments.max_updates))


def study_named(name: str, known: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Of several with one name, the latest."""
    found = [each for each in known if each["name"].lower() == name.lower()]
    found += [each for each in known if len(name) >= _SHORTEST_ID and each["id"].startswith(name.lower())]
    if not found:
        raise unknown_name("study", name, dict.fromkeys(each["name"] for each in known))
    return found[0]


def _frame_rate(value: float | None) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise InputError(f"--min-fps {value:g}: give a number of images per second, from 0")
    return value


def _share(text: str | None) -> float | None:
    if text is None:
        return None
    try:
        share = float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError:
        share = math.nan
    if not 0 <= share <= 1:
        raise InputError(f"--max-updates {text}: give a share of the batches, as 10% or as 0.1")
    return share
