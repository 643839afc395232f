"""The ``cutlass-tune`` command: thin wrappers over the functions that torch.compile uses."""

import io
import sys
from typing import Annotated

import typer

from .. import __version__
from ..config import spelling
from . import bench, build, cache, candidates, doctor, report, run, transfer, tune

app = typer.Typer(
    help="CUTLASS GEMM autotuning for torch.compile.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"cutlass-tune {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a path or a name may not fit its encoding
            stream.reconfigure(errors="backslashreplace")
    spelling.warn_of_misspelt_variables()


app.command(context_settings=run.CONTEXT)(run.run)
app.command()(tune.tune)
app.command()(transfer.export)
app.command("import")(transfer.import_)
app.add_typer(cache.app, name="cache")
app.command()(report.report)
app.command()(candidates.candidates)
app.command()(build.build)
app.command()(bench.bench)
app.command()(doctor.doctor)
