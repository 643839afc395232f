"""Sees which of our kernels compiled code launches, for the pytest plugin.

A profiler would also see tuning's trial launches, is slow to start, and excludes any other.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch._inductor.virtualized import NullHandler, V

from ...kernels.family import Launch
from ...system import devices

_IN_GRAPH = "_cutlass_tune_kernels"

_listeners: dict[object, set[str]] = {}
_in_open_capture: set[str] = set()


@contextlib.contextmanager
def recording() -> Iterator[set[str]]:
    """Collects the names of the kernels that the block launches or replays, on any thread."""
    key = object()
    try:
        yield _listeners.setdefault(key, set())
    finally:
        del _listeners[key]


def _report(kernels: Iterable[str]) -> None:
    for listener in list(_listeners.values()):
        listener.update(kernels)


def note_launches(stock: Any, self: Any, *args: Any, **kwargs: Any) -> Launch | None:
    launch, kernel = stock(self, *args, **kwargs), self.candidate.kernel
    if launch is None:
        return None

    def launch_and_note(stream: int) -> None:
        launch(stream)
        if not isinstance(V.graph, NullHandler):  # a graph is being compiled, so this is a trial
            return
        if devices.is_capturing():
            _in_open_capture.add(kernel)
        else:
            _report([kernel])

    return launch_and_note


def note_capture(stock: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    setattr(self, _IN_GRAPH, frozenset(_in_open_capture))
    _in_open_capture.clear()
    return stock(self, *args, **kwargs)


def note_replay(stock: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    result = stock(self, *args, **kwargs)
    _report(getattr(self, _IN_GRAPH, ()))
    return result
