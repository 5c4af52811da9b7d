"""A table as Markdown, LaTeX and CSV."""

import re
from collections.abc import Callable

from coins_jax.core.io.sheets import to_csv
from coins_jax.core.sweeps.table import Cell, Line, Table

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": "$<$", ">": "$>$", "|": "$|$", "\u2013": "--", "[": "{[}", "]": "{]}"}
_LATEX |= {mark: f"\\{mark}" for mark in "&%$#_{}"}


def _text(cell: Cell) -> str:
    parts = []
    if cell.mean is not None:
        digits = 3 if abs(cell.published or cell.mean) < 1 else 1
        parts.append(f"{cell.mean:.{digits}f}")
        if cell.interval:
            low, high = (f"{bound:.{digits}f}" for bound in cell.interval)
            parts.append(f"({low} to {high})" if "-" in low else f"({low}\u2013{high})")
    if cell.difference:
        parts.append(f"p={p:.3f}" if (p := cell.difference.p) >= 0.001 else "p<0.001")
    if cell.published is not None:
        parts.append(f"[{cell.published:g}]")
    return " ".join(parts)


def _grid(table: Table, escape: Callable[[str], str]) -> list[list[str]]:
    def cells(line: Line) -> list[str]:
        sizes = " / ".join(f"{size:,}" for size in line.sizes)
        runs = "; ".join(filter(None, [str(line.runs or ""), line.remark]))
        return [line.name, sizes, runs, *map(_text, line.cells.values())]

    head = ["Model", "Train / test", "Runs", *table.columns.values()]
    return [[escape(text) for text in row] for row in (head, *map(cells, table.lines))]


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*<&|]|(?<!\w)_|\](?=\())", r"\\\1", " ".join(text.split()))


def markdown(table: Table) -> str:
    head, *rows = ("| " + " | ".join(row) + " |" for row in _grid(table, _markdown_text))
    rule = "|---" * (3 + len(table.columns)) + "|"
    notes = (f"- {_markdown_text(note)}" for note in table.notes)
    return "\n".join([f"**{_markdown_text(table.title)}**", "", head, rule, *rows, "", *notes, ""])


def _latex_text(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))


def latex(table: Table) -> str:
    head, *rows = (" & ".join(row) + r" \\" for row in _grid(table, _latex_text))
    lines = [
        "% Needs the packages booktabs and graphicx.",
        r"\begin{table*}",
        r"\resizebox{\linewidth}{!}{%",
        r"\begin{tabular}{" + "l" * (3 + len(table.columns)) + "}",
        *(r"\toprule", head, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}}",
        r"\caption{" + _latex_text(" ".join([f"{table.title}.", *table.notes])) + "}",
        r"\end{table*}",
    ]
    return "\n".join([*lines, ""])


def csv(table: Table) -> str:
    """A row for each cell, with the figures unrounded."""
    head = "model metric train test runs mean low high published"
    head += " against difference difference_low difference_high p remark"
    rows: list[list] = [head.split()]
    for line in table.lines:
        for metric, cell in line.cells.items():
            found, blank = cell.difference, [None] * 2
            test = [line.against, found.value, *found.interval, found.p] if found else [None] * 5
            scores = [cell.mean, *(cell.interval or blank), cell.published]
            rows.append(
                [line.name, metric, *(line.sizes or blank), line.runs, *scores, *test, line.remark]
            )
    return to_csv(rows)


FILES = {"table.md": markdown, "table.tex": latex, "table.csv": csv}
