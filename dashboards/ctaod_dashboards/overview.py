"""The answers of several studies on one page, and whether training's and adapting's gains add up."""

from ctaod_dashboards.report import SELECTION_NOTES, SYNTHETIC_NOTE, recommendation, troubles_section
from ctaod_dashboards.split_report import split_recommendations
from ctaod_dashboards.stream_tables import Summary, gain_text
from ctaod_dashboards.tables import literal, percent, table

_CHAIN = (
    "Gains are points of mAP over the baseline's model without adaptation, with 95% paired bootstrap "
    "intervals over the images. The excess is the gain of both, less the two gains alone: at 0 they add up, "
    "and below it they overlap."
)


def render_overview(summary: Summary) -> str:
    parts = [
        f"# {summary['name']}",
        SYNTHETIC_NOTE * summary["synthetic"],
        *troubles_section(summary["trials"]),
    ]
    for study in summary["studies"]:
        parts += [f"## {study['name']}", f"Its report: {literal(study['report'])}"]
        if "splits" in study:
            parts.append(split_recommendations(study))
        elif study.get("recommended"):
            parts += [
                recommendation(study["recommended"], study["job"]),
                SELECTION_NOTES.get(study["selection"], ""),
            ]
    if summary["chain"]:
        gains = ("training", "adapting", "both", "excess")
        rows = [
            [
                f"{each['row']} and {each['method']}, from {each['split']} to {each['stream']}",
                percent(each["mAP"]),
                *(gain_text(each[name]) for name in gains),
            ]
            for each in summary["chain"]
        ]
        parts += [
            "### Do the two gains add up?",
            _CHAIN,
            table(["", "Neither", *map(str.capitalize, gains)], rows),
        ]
    return "\n\n".join(filter(None, parts)) + "\n"
