"""Tables, and their Markdown, which is aligned so that it reads well in a terminal too."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


def percent(fraction: float | None, decimals: int = 1) -> str:
    return "undefined" if fraction is None else f"{100 * fraction:.{decimals}f}"


def printable(text: str) -> str:
    """Without the control characters that would steer a terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else " " for letter in text)


def literal(text: str) -> str:
    """Names come from users' files, and must steer neither Markdown nor the terminal."""
    return re.sub(r"([\\|<\[`*&]|(?<![^\W_])_)", r"\\\1", printable(text).replace("\n", " "))


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The first column is text, the others are numbers."""
    header, *rows = ([literal(text) for text in cells] for cells in (header, *rows))
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]

    def line(cells: Sequence[str]) -> str:
        numbers = (cell.rjust(width) for cell, width in zip(cells[1:], widths[1:], strict=True))
        return "| " + " | ".join([cells[0].ljust(widths[0]), *numbers]) + " |"

    return "\n".join(line(cells) for cells in (header, rule, *rows))


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    title: str = ""

    def markdown(self) -> str:
        return f"### {literal(self.title)}\n\n" * bool(self.title) + table(self.header, self.rows)


class Section(NamedTuple):
    """All its words are plain text."""

    title: str
    about: str
    tables: Sequence[Table]
    notes: Sequence[str] = ()
    is_validation: bool = False

    def markdown(self) -> str:
        about = "\n".join(map(literal, self.about.splitlines()))
        parts = [
            f"## {literal(self.title)}",
            about,
            *map(Table.markdown, self.tables),
            *map(literal, self.notes),
        ]
        return "\n\n".join(filter(None, parts))


def domain_table(domains: Sequence[Mapping[str, Any]]) -> Table:
    """One run, a row per domain."""
    per_class = sorted({key for domain in domains for key in domain if key.startswith("AP50/")})
    scores = ["mAP", "AP50", *(per_class if len(per_class) <= 4 else [])]
    rows = [
        [
            domain["name"],
            str(domain["images"]),
            *(percent(domain.get(score)) for score in scores),
            f"{domain['backward_steps']}/{domain['forward_steps']}",
        ]
        for domain in domains
    ]
    return Table(["Domain", "Images", *scores, "Updates"], rows)
