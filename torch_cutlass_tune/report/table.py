"""The report as plain text."""

from __future__ import annotations

import io
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from . import words
from .summary import Row, by_gpu

_NARROWEST = 80  # columns; in fewer, a problem's sizes would be broken up


def render(rows: Sequence[Row], width: int) -> str:
    """One table for each GPU model. Names wrap to fit ``width``; figures never do."""
    text = io.StringIO()
    console = Console(file=text, width=max(width, _NARROWEST), height=1, color_system=None)
    # A Text is taken as it is, where a str would be read as markup.
    for group in by_gpu(rows):
        console.print(Text(words.gpu(group[0])), _table(group), Text(words.totals(group)))
        console.line()
    for footnote in words.footnotes(rows):
        console.print(Text(footnote))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).rstrip()


def _table(rows: Sequence[Row]) -> Table:
    table = Table(box=None, padding=(0, 0, 0, 2), pad_edge=False)
    table.add_column("#", justify="right", no_wrap=True)
    table.add_column("problem", overflow="fold")
    table.add_column("winner", overflow="fold", max_width=len("+ pointwise"))
    for heading in words.cells(rows[0]):
        table.add_column("\n".join(heading.rsplit(" ", 1)), justify="right", no_wrap=True)
    for row in rows:
        notes = words.notes(row)
        problem = words.problem(row) + (f"\n({'; '.join(notes)})" if notes else "")
        cells = (str(row.number), problem, words.winner(row), *words.cells(row).values())
        table.add_row(*map(Text, cells))
    return table
