"""Sees which of our kernels compiled code launches, for tests. Nothing else imports this.

A profiler would also see tuning's trial launches, is slow to start, and excludes any other.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._inductor.virtualized import NullHandler, V

from ...kernels.family import Launch
from ...runtime.static import Binaries
from ...system import devices

_IN_GRAPH = "_cutlass_tune_kernels"

_listeners: dict[object, set[str]] = {}
_in_open_capture: set[str] = set()


@functools.cache
def watch() -> None:
    """From now on. What was first launched or captured before this stays unseen."""
    _hook_launches()
    _hook_graphs()


@contextlib.contextmanager
def recording() -> Iterator[set[str]]:
    """Collects the names of the kernels that the block launches or replays, on any thread."""
    watch()
    key = object()
    try:
        yield _listeners.setdefault(key, set())
    finally:
        del _listeners[key]


def _report(kernels: Iterable[str]) -> None:
    for listener in list(_listeners.values()):
        listener.update(kernels)


def _note_launch(kernel: str) -> None:
    if not isinstance(V.graph, NullHandler):  # a graph is being compiled, so this is a trial
        return
    if devices.is_capturing():
        _in_open_capture.add(kernel)
    else:
        _report([kernel])


def _hook_launches() -> None:
    stock = Binaries.bind

    @functools.wraps(stock)
    def bind(self: Binaries, *args: Any, **kwargs: Any) -> Launch | None:
        launch, kernel = stock(self, *args, **kwargs), self._candidate.kernel
        if launch is None:
            return None

        def launch_and_note(stream: int) -> None:
            launch(stream)
            _note_launch(kernel)

        return launch_and_note

    runner: Any = Binaries
    runner.bind = bind


def _hook_graphs() -> None:
    graph: Any = torch.cuda.CUDAGraph
    stock_end, stock_replay = graph.capture_end, graph.replay

    @functools.wraps(stock_end)
    def capture_end(self: Any, *args: Any, **kwargs: Any) -> Any:
        setattr(self, _IN_GRAPH, frozenset(_in_open_capture))
        _in_open_capture.clear()
        return stock_end(self, *args, **kwargs)

    @functools.wraps(stock_replay)
    def replay(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock_replay(self, *args, **kwargs)
        _report(getattr(self, _IN_GRAPH, ()))
        return result

    graph.capture_end, graph.replay = capture_end, replay
