"""``cutlass-tune report``."""

import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from ..report import destination, words
from ..report.summary import Row, summarise, to_json
from ..report.text import printable
from .arguments import Json, fail, stored_entries

_PIPED = (100, 24)  # columns and lines, where no terminal says


def report(
    export: Annotated[
        Path | None,
        typer.Argument(
            metavar="[EXPORT]", help="A file from `cutlass-tune export`, in place of the cache."
        ),
    ] = None,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write one self-contained page, with plots."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show what tuning chose, what that gains and what it cost. Needs no GPU."""
    rows = summarise(stored_entries(export))
    if not rows:
        typer.echo(words.NOTHING, err=as_json)
    if html is not None:
        _write_page(rows, html, export)
        typer.echo(f"Written to {printable(html)}", err=as_json)
    if as_json:
        typer.echo(to_json(rows))
    elif rows and html is None:
        from ..report import table  # rich is for this alone

        text = table.render(rows, shutil.get_terminal_size(_PIPED).columns)
        encoding = sys.stdout.encoding or "utf-8"
        typer.echo(text.encode(encoding, "backslashreplace").decode(encoding))


def _write_page(rows: list[Row], path: Path, export: Path | None) -> None:
    from ..report import page  # matplotlib takes a second to import

    try:
        if cause := destination.refusal(path, export):
            fail(f"--html cannot replace {str(path)!r}: {cause}")
        destination.write(path, page.render(rows))
    except OSError as error:
        fail(f"--html cannot write to {str(path)!r}: {error.strerror}")
