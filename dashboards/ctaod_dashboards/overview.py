"""The answers of several studies side by side, and whether training's and adapting's gains add up."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ctaod_dashboards.answers import SYNTHETIC_NOTE
from ctaod_dashboards.report import troubles_markdown
from ctaod_dashboards.stream_tables import gain_text
from ctaod_dashboards.tables import Section, Table, literal, percent
from ctaod_dashboards.view import StudyView

Chain = Sequence[Mapping[str, Any]]
_CHAIN = (
    "Gains are points of mAP over the baseline's model without adaptation, with 95% paired bootstrap "
    "intervals over the images. The excess is the gain of both, less the two gains alone: at 0 they add up, "
    "and below it they overlap."
)


def answers_section(views: Sequence[StudyView]) -> Section:
    rows = []
    for view in views:
        name = view.summary["name"]
        rows += [[name, *[""] * 4, view.state]] * (not view.answers)
        for answer in view.answers:
            gain = next((value for fact, value in answer.facts.items() if fact.startswith("Gain")), "")
            mean, *costs = (answer.facts.get(fact, "") for fact in ("mAP", "FPS", "Updates"))
            rows.append([", ".join(filter(None, (name, answer.subject))), mean, gain, *costs, answer.setting])
    about = "Each study's own streams and baseline, so compare the gains rather than the scores."
    return Section(
        "Recommended", about, [Table(["Study", "mAP (%)", "Gain", "FPS", "Updates", "Setting"], rows)]
    )


def chain_sections(chain: Chain) -> Iterator[Section]:
    gains = ("training", "adapting", "both", "excess")
    rows = [
        [
            f"{each['row']} and {each['method']}, from {each['split']} to {each['stream']}",
            percent(each["mAP"]),
            *(gain_text(each[name]) for name in gains),
        ]
        for each in chain
    ]
    if rows:
        yield Section(
            "Do the two gains add up?", _CHAIN, [Table(["", "Neither", *map(str.capitalize, gains)], rows)]
        )


def render_overview(title: str, views: Sequence[StudyView], chain: Chain = ()) -> str:
    trials = {trial["id"]: trial for view in views for trial in view.summary["trials"]}
    parts = [
        f"# {literal(title)}",
        SYNTHETIC_NOTE * any(view.summary["synthetic"] for view in views),
        *troubles_markdown(list(trials.values())),
    ]
    for view in views:
        parts += [
            f"## {literal(view.summary['name'])}",
            *(each.markdown() for each in view.answers),
            view.state,
        ]
    parts += [section.markdown() for section in chain_sections(chain)]
    return "\n\n".join(filter(None, parts)) + "\n"
