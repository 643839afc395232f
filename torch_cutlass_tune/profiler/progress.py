"""A progress bar that shows only on a terminal, and leaves nothing behind."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_advance: ContextVar[Callable[[str], None] | None] = ContextVar("advance", default=None)


@contextlib.contextmanager
def bar(steps_left: Callable[[], int]) -> Iterator[None]:
    """Within another bar's block, that one goes on. Steps may be added or dropped on the way."""
    if _advance.get() or not steps_left() or sys.stderr is None or not sys.stderr.isatty():
        yield
        return

    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as shown:
        task, done = shown.add_task("tuning", total=1), 0

        def step(title: str) -> None:
            nonlocal done
            done += 1
            shown.update(task, description=title, completed=done / (done + max(1, steps_left())))

        token = _advance.set(step)
        try:
            yield
        finally:
            _advance.reset(token)


def advance(title: str) -> None:
    if step := _advance.get():
        step(title)
