"""A table as a file for a spreadsheet or a paper. Names in it come from users' files, and stay text."""

import csv
import io
import re

from ctaod_dashboards.tables import Table, printable

_NUMBER = re.compile(r"[+-]?[\d,]*\.?\d+")
_LATEX = str.maketrans(
    {
        **{sign: f"\\{sign}" for sign in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",  # after a row's end, either of these two would be an option of `\\`
        "*": "{*}",
        "±": r"$\pm$",
        "\n": " ",
    }
)


def as_csv(table: Table) -> str:
    """A cell that a spreadsheet would run as a formula gets a leading apostrophe."""

    def cell(text: str) -> str:
        text = printable(text).strip()
        return f"'{text}" if text.startswith(tuple("=+-@")) and not _NUMBER.fullmatch(text) else text

    csv.writer(file := io.StringIO()).writerows(map(cell, row) for row in (table.header, *table.rows))
    return file.getvalue()


def as_latex(table: Table) -> str:
    """It needs the booktabs package."""
    header, *rows = (
        " & ".join(printable(text).translate(_LATEX) for text in row) + r" \\"
        for row in (table.header, *table.rows)
    )
    opening = rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}"
    return "\n".join([opening, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])


def table_files(table: Table) -> dict[str, str]:
    """By their suffix."""
    return {"csv": as_csv(table), "md": table._replace(title="").markdown() + "\n", "tex": as_latex(table)}


def file_stem(*words: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", " ".join(words).lower()).strip("-")[:80]
