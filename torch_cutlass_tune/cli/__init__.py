"""The ``cutlass-tune`` command: thin wrappers over the functions that torch.compile uses."""

import typer

from . import bench, build, candidates, doctor

app = typer.Typer(
    help="CUTLASS GEMM autotuning for torch.compile.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(candidates.candidates)
app.command()(build.build)
app.command()(bench.bench)
app.command()(doctor.doctor)
