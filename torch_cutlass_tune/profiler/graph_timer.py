"""Times replays of CUDA graphs. Only for a process of our own: a capture breaks other threads."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .timer import Inputs, Span, Timer, stamp


@contextlib.contextmanager
def _capturing() -> Iterator[torch.cuda.CUDAGraph]:
    with contextlib.ExitStack() as afterwards:
        if gc.isenabled():  # collecting some other graph would invalidate this capture
            gc.disable()
            afterwards.callback(gc.enable)
        graph = torch.cuda.CUDAGraph()
        # Capture updates the generator's tensors in place, and other graphs may have made those in
        # inference mode.
        with torch.inference_mode():
            graph.capture_begin(capture_error_mode="thread_local")
        afterwards.callback(graph.capture_end)
        yield graph


class GraphTimer(Timer[Inputs]):
    def prepare(self, bind: Callable[[Inputs], Callable[[], object]], *, spaced: bool) -> Any:
        with self._on_side_stream():
            calls = self._warmed_up(bind)
            results: list[object] = [None] * len(calls)  # kept, so that outputs rotate too

            with _capturing() as graph:
                for launch in range(self.launches):
                    turn = launch % len(calls)
                    results[turn] = calls[turn]()
                    if spaced:
                        self._spacer.add_(1)
        return graph, self.launches, (calls, self._spacer)  # the graph uses their memory

    def replay(self, sample: Any) -> None:
        with self._on_side_stream():
            self._run(sample)

    def _run(self, sample: Any) -> Span:
        (graph, launches, _), start = sample, stamp()
        with torch.inference_mode():
            graph.replay()
        return Span(start, stamp(), launches)
