"""Reading the values that people type, and refusing bad ones by name."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Annotated, Any, NoReturn

import typer

from ..config import presets
from ..config.schema import CAP, FAMILY_NAMES, SETTINGS, SWIZZLE_VALUES
from ..config.snapshot import current_settings
from ..core.problem import REFERENCE_GPUS, Gpu
from ..core.settings import Search, Settings
from ..offline.workloads import sizes_in
from ..report.text import printable

Arch = Annotated[str, typer.Option(help=f"The GPU architecture: {', '.join(REFERENCE_GPUS)}.")]
Dtype = Annotated[str, typer.Option(help="bf16 or fp16.")]
Swizzles = Annotated[
    str | None, typer.Option(metavar="1,2,4", help=f"In place of {SWIZZLE_VALUES}.")
]
Families = Annotated[
    str | None, typer.Option(metavar="cute,collective", help=f"In place of {FAMILY_NAMES}.")
]

Preset = Annotated[
    str | None, typer.Option(help=f"{', '.join(presets.NAMES)}, or a TOML file of settings.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}


def say(message: str, *, err: bool = False) -> None:
    """For lines that may hold a file's text."""
    typer.echo("\n".join(map(printable, message.splitlines())), err=err)


def fail(message: str, status: int = 2) -> NoReturn:
    say(f"cutlass-tune: {message}", err=True)
    raise typer.Exit(status)


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """For code that refuses bad input with a ``ValueError``."""
    try:
        yield
    except ValueError as error:
        fail(str(error))


def using(preset: str | None) -> contextlib.AbstractContextManager[None]:
    with plain_errors():
        return presets.Preset({} if preset is None else presets.beneath_variables(preset))


def parse_backends(text: str | None) -> str | None:
    """Inductor passes over a mistyped name, which would leave that rival out."""
    if text is None:
        return None
    return ",".join(choose("--backends", [text.upper()], ("ATEN", "TRITON", "CUTLASS", "CPP")))


def parse_shape(text: str) -> tuple[int, int, int]:
    try:
        return sizes_in(text)
    except ValueError as error:
        fail(f"--shape {error}")


def parse_arch(text: str) -> Gpu:
    gpu = REFERENCE_GPUS.get(text) or REFERENCE_GPUS.get(f"{text}a")
    if gpu is None:
        *others, last = REFERENCE_GPUS
        fail(f"--arch must be {', '.join(others)} or {last}; got {text!r}")
    return gpu


def parse_dtype(text: str) -> str:
    dtype = _DTYPES.get(text, text)
    if dtype not in _DTYPES.values():
        fail(f"--dtype must be {' or '.join(_DTYPES)}; got {text!r}")
    return dtype


def choose(option: str, given: list[str] | None, valid: Collection[str]) -> list[str]:
    """The values of an option that may be repeated or comma-separated; all of them if absent."""
    names = [name.strip() for text in given or () for name in text.split(",")]
    for name in names:
        if name not in valid:
            fail(f"{option} must be among {', '.join(valid)}; got {name!r}")
    return [name for name in valid if name in names or not names]


def settings() -> Settings:
    """The settings that the environment gives."""
    with plain_errors():
        return current_settings()


def search(cap: int | None, swizzles: str | None, families: str | None) -> Search:
    """The environment's search, with these options in place of its settings."""
    changes: dict[str, Any] = {}
    with plain_errors():
        if cap is not None:
            changes["cap"] = SETTINGS[CAP].check(cap, f"--cap ({CAP})")
        for option, name, text in (
            ("swizzles", SWIZZLE_VALUES, swizzles),
            ("families", FAMILY_NAMES, families),
        ):
            if text is not None:
                values = SETTINGS[name].check(SETTINGS[name].read(text), f"--{option} ({name})")
                changes[option] = values and tuple(sorted(set(values)))
    return replace(settings().search, **changes)
