"""One or several studies as a single HTML file that needs no network."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import jinja2
import vl_convert

from ctaod_dashboards.answers import SYNTHETIC_NOTE
from ctaod_dashboards.charts.drawing import PALETTE, THEME, Figure, Spec
from ctaod_dashboards.exports import file_stem, table_files
from ctaod_dashboards.overview import Chain, answers_section, chain_sections
from ctaod_dashboards.records import Summary
from ctaod_dashboards.report import TROUBLES, troubles_of
from ctaod_dashboards.view import StudyView

_PAPER_WIDTHS = {False: 360, True: 720}  # points: one column, or both


def render_page(title: str, views: Sequence[StudyView], chain: Chain = ()) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.get_template("page.html").render(
        title=title,
        views=views,
        overview=[answers_section(views), *chain_sections(chain)] if len(views) > 1 else [],
        synthetic_note=SYNTHETIC_NOTE,
        troubles_title=TROUBLES,
        troubles_of=troubles_of,
        provenance=provenance,
        table_files=table_files,
        file_stem=file_stem,
        look={"theme": THEME, "palette": PALETTE},
        vega=_vega() if any(view.figures for view in views) else "",
    )


def provenance(summary: Summary) -> dict[str, str]:
    """What the results came from."""
    trials = summary["trials"]

    def values(section: str, key: str) -> str:
        return "; ".join(dict.fromkeys(str(trial[section][key]) for trial in trials if section in trial))

    counts = Counter(trial["status"] for trial in trials)
    facts = {
        "Study": f"{summary['job']}, {summary['id']}",
        "Trials": ", ".join(f"{count:,} {status}" for status, count in counts.items()),
        "Detector": values("params", "detector"),
        **{
            f"{stream['name']} ({stream['role']})": f"{stream['images']:,} {stream['data']} images of "
            f"{stream['dataset']}. Domains: {stream['domains'].replace(',', ', ')}"
            for stream in summary["streams"]
        },
        **{
            f"Classes left out of {name}": ", ".join(own)
            for name, own in summary["unmatched_classes"].items()
        },
        "Seeds": values("params", "seed"),
        "Hardware": values("run", "hardware"),
        "Precision": values("run", "precision"),
        "PyTorch": values("run", "torch"),
        "Code version": values("run", "code"),
    }
    return {name: value for name, value in facts.items() if value}


def paper_files(view: StudyView) -> Iterator[tuple[str, bytes]]:
    """Each table in three formats, and each figure's default view as SVG and PDF."""
    seen = Counter[str]()
    for section in view.sections:
        for table in section.tables:
            seen[
                stem := file_stem(section.title, table.title or table.header[0] * (len(section.tables) > 1))
            ] += 1
            stem += f".{seen[stem]}" * (seen[stem] > 1)
            yield from (
                (f"tables/{stem}.{suffix}", text.encode()) for suffix, text in table_files(table).items()
            )
    for figure in view.figures:
        svg = vl_convert.vegalite_to_svg(_on_paper(figure), allowed_base_urls=[])
        yield f"figures/{figure.name}.svg", svg.encode()
        yield f"figures/{figure.name}.pdf", vl_convert.svg_to_pdf(svg)


def _on_paper(figure: Figure) -> Spec:
    spec: dict[str, Any] = {**next(iter(figure.variants.values())), "config": THEME}
    width = {"width": _PAPER_WIDTHS[figure.is_wide]}
    return spec | ({"vconcat": [panel | width for panel in spec["vconcat"]]} if "vconcat" in spec else width)


@functools.cache
def _vega() -> str:
    return vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;").replace("</script", r"<\/script")
