"""``cutlass-tune run``."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from .. import offline
from ..config import job, presets, spelling
from ..config.schema import ALWAYS, ENABLED, RECORD_FILE, SETTINGS
from ..store import record
from ..system.files import absolute
from . import arguments
from .arguments import fail

CONTEXT = {"allow_interspersed_args": False}
"""All that follows the script's name is the script's."""


def run(
    command: Annotated[
        list[str], typer.Argument(metavar="SCRIPT [ARGS]...", help="A Python script.")
    ],
    record_file: Annotated[
        Path | None,
        typer.Option("--record", help="Add its GEMMs to this file, for `tune`, and tune nothing."),
    ] = None,
    preset: arguments.Preset = None,
    always: Annotated[
        bool, typer.Option("--always", help="Also where it compiles without max-autotune.")
    ] = False,
    module: Annotated[
        bool, typer.Option("-m", help="SCRIPT is a module, such as torch.distributed.run.")
    ] = False,
) -> None:
    """Run an unchanged script with the backend on, in the processes that it starts too."""
    if not module and not os.path.exists(command[0]):
        fail(f"there is no script {command[0]!r}: name a Python file, or a module with -m")
    variables = {SETTINGS[ENABLED].variable: "1"}
    with arguments.using(preset):
        arguments.settings()
    if preset is not None:  # paths are absolute, since the script may change its directory
        variables[presets.VARIABLE] = preset if preset in presets.NAMES else str(absolute(preset))
    if misspelt := spelling.misspelt_variables():
        variables[spelling.ALREADY_NAMED] = " ".join(misspelt)
    if always:
        variables[SETTINGS[ALWAYS].variable] = "1"
    if record_file is not None:
        variables[SETTINGS[RECORD_FILE].variable] = str(absolute(record_file))
        with arguments.plain_errors():
            record.add(absolute(record_file), [])

    environment = job.environment_with(variables, Path(offline.__file__).with_name("startup"))
    sys.stdout.flush()
    os.execve(sys.executable, [sys.executable, *["-m"] * module, *command], environment)
