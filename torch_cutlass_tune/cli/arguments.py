"""Reading the values that people type, and refusing bad ones by name."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NoReturn

import typer

from ..config.snapshot import current_settings
from ..settings import Settings


def fail(message: str, status: int = 2) -> NoReturn:
    typer.echo(f"cutlass-tune: {message}", err=True)
    raise typer.Exit(status)


def parse_shape(text: str) -> tuple[int, int, int]:
    parts = re.split("[xX\N{MULTIPLICATION SIGN}]", text)
    if len(parts) != 3 or not all(re.fullmatch(r"\s*0*[1-9][0-9]{0,17}\s*", p) for p in parts):
        fail(
            f"--shape must be MxNxK with three positive sizes, such as 512x4096x1024; got {text!r}"
        )
    m, n, k = map(int, parts)
    return m, n, k


def choose(option: str, given: list[str] | None, valid: Collection[str]) -> list[str]:
    """The values of an option that may be repeated or comma-separated; all of them if absent."""
    names = [name.strip() for text in given or () for name in text.split(",")]
    for name in names:
        if name not in valid:
            fail(f"{option} must be among {', '.join(valid)}; got {name!r}")
    return [name for name in valid if name in names or not names]


def settings() -> Settings:
    """The settings that the environment gives."""
    try:
        return current_settings()
    except ValueError as error:
        fail(str(error))
