"""Tables as plain text, and the report as such tables."""

from __future__ import annotations

import io
from collections.abc import Iterable, Sequence

from rich.console import Console, RenderableType
from rich.table import Table

from . import words
from .summary import Row, by_gpu

_NARROWEST = 80  # columns; in fewer, a problem's sizes would be broken up


def render(rows: Sequence[Row], width: int) -> str:
    """One table for each GPU model. Names wrap to fit ``width``; figures never do."""
    parts: list[RenderableType] = []
    for group in by_gpu(rows):
        parts += [words.gpu(group[0]), _table(group), words.totals(group), ""]
    return as_text([*parts, *words.footnotes(rows)], max(width, _NARROWEST))


def as_text(parts: Iterable[RenderableType], width: int) -> str:
    """Strings, also those in a table, are taken as they are, and not read as markup."""
    text = io.StringIO()
    console = Console(
        file=text,
        width=width,
        height=1,
        color_system=None,
        markup=False,
        emoji=False,
        force_jupyter=False,
    )
    for part in parts:
        console.print(part)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).rstrip()


def empty_table() -> Table:
    return Table(box=None, padding=(0, 0, 0, 2), pad_edge=False)


def _table(rows: Sequence[Row]) -> Table:
    table = empty_table()
    table.add_column("#", justify="right", no_wrap=True)
    table.add_column("problem", overflow="fold")
    table.add_column("winner", overflow="fold", max_width=len("+ pointwise"))
    for heading in words.cells(rows[0]):
        table.add_column("\n".join(heading.rsplit(" ", 1)), justify="right", no_wrap=True)
    for row in rows:
        notes = words.notes(row)
        problem = words.problem(row) + (f"\n({'; '.join(notes)})" if notes else "")
        table.add_row(str(row.number), problem, words.winner(row), *words.cells(row).values())
    return table
