"""``cutlass-tune report``."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from ..offline import inventory
from ..offline.inventory import LeftOut
from ..report import destination, words
from ..report.summary import Row, summarise, to_json
from ..report.text import printable
from ..store.bundle import Bundle
from .arguments import Json, fail, plain_errors, say, settings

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
    left_out: list[LeftOut] = []
    if export is None:
        found = inventory.of_decisions(settings().cache_dir)
        rows, left_out = summarise(found.entries), found.left_out
    else:
        with plain_errors():
            rows = summarise(Bundle.read(export).entries)
    if not rows and not left_out:
        typer.echo(words.NOTHING, err=as_json)
    if html is not None:
        _write_page(rows, left_out, html, export)
        typer.echo(f"Written to {printable(html)}", err=as_json)
    if as_json:
        typer.echo(to_json(rows, left_out))
    elif rows and html is None:
        from ..report import table  # rich is for this alone

        typer.echo(table.render(rows, shutil.get_terminal_size(_PIPED).columns))
    for line in words.left_out(left_out):
        say(line, err=as_json)


def _write_page(rows: list[Row], left_out: list[LeftOut], path: Path, export: Path | None) -> None:
    from ..report import page  # matplotlib takes a second to import

    try:
        if cause := destination.refusal(path, export):
            fail(f"--html cannot replace {str(path)!r}: {cause}")
        destination.write(path, page.render(rows, left_out))
    except OSError as error:
        fail(f"--html cannot write to {str(path)!r}: {error.strerror}")
