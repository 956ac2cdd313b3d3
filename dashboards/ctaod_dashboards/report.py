"""A study's parts, and its report as Markdown, from its stored summary."""

from collections.abc import Sequence

from ctaod_dashboards.answers import SYNTHETIC_NOTE, Answer
from ctaod_dashboards.records import Summary
from ctaod_dashboards.split_report import split_sections
from ctaod_dashboards.stream_report import stream_sections
from ctaod_dashboards.tables import Section, literal
from ctaod_dashboards.tradeoff import Trial, trial_label

TROUBLES = "Trials that failed, collapsed or were pruned"


def sections_of(summary: Summary) -> list[Section]:
    return list(split_sections(summary) if summary["kind"] == "splits" else stream_sections(summary))


def troubles_of(trials: Sequence[Trial]) -> list[tuple[str, str]]:
    """Each one's trial and cause."""
    found = []
    for trial in trials:
        failure = f"failed: {' '.join(trial['error'].split())}" if "error" in trial else ""
        causes = filter(None, (failure, trial.get("pruned", ""), *trial.get("warnings", ())))
        found += [(trial_label(trial), cause) for cause in causes]
    return found


def troubles_markdown(trials: Sequence[Trial]) -> list[str]:
    lines = [literal(f"- {label}: {cause}") for label, cause in troubles_of(trials)]
    return [f"## {TROUBLES}", "\n".join(lines)] if lines else []


def render_report(summary: Summary, answers: Sequence[Answer] = (), state: str = "") -> str:
    """It ends with the answer, which is what stays on the screen."""
    parts = [
        f"# {literal(summary['name'])}",
        SYNTHETIC_NOTE * summary["synthetic"],
        *(section.markdown() for section in sections_of(summary)),
        *troubles_markdown(summary["trials"]),
        "## Recommended" * bool(answers),
        *(answer.markdown() for answer in answers),
        state,
        f"The model: {literal(summary['model'])}" if "model" in summary else "",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"
