"""What the benchmark's scripts take on their command lines."""

import typer

from ..offline.workloads import sizes_in


def parse_shape(text: str) -> tuple[int, int, int]:
    try:
        return sizes_in(text)
    except ValueError as error:
        raise typer.BadParameter(f"a shape {error}") from None
