"""Times launches in the user's process, where no CUDA graph may be captured.

A sample's launches are queued behind a gate, so the GPU runs them without waiting for the host, as
it would a graph's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..kernels.family import LaunchError
from ..system import journal
from .timer import Inputs, Span, Timer, stamp

MAX_LAUNCHES = 64
"""In a sample. The driver queues about a thousand kernels, and one call may launch several."""

_MIN_LAUNCHES = 3
_TRIES = 2
_GAP_ROUNDS = 7
_MAX_GAP_US = 2.0  # any more is from other work on the card

_gaps_us: dict[torch.device, float] = {}


class QueueTimer(Timer[Inputs]):
    def __init__(self, sets: Sequence[Inputs], launches: int, device: torch.device) -> None:
        from .gate import Gate  # these need cuda-bindings, which ranking does not
        from .launch_gap import empty_launches

        super().__init__(sets, min(launches, MAX_LAUNCHES), device)
        self._turn = 0
        self._results: list[object] = [None] * len(sets)  # kept, so that outputs rotate too
        try:
            self._gate = Gate(device)
            with self._on_side_stream():
                self._empty_launches = empty_launches(device)
        except LaunchError as error:
            journal.warn_once(f"the driver refused a kernel that the timer needs: {error}")
            self.includes_host = True

    def prepare(self, bind: Callable[[Inputs], Callable[[], object]], *, spaced: bool) -> Any:
        with self._on_side_stream():
            return self._warmed_up(bind), spaced

    def launch_gap_us(self) -> float:
        if self.includes_host or not self._empty_launches:
            return 0.0
        if self._device not in _gaps_us:
            timer = QueueTimer([None], MAX_LAUNCHES, self._device)
            samples = {call: ([call], False) for call in self._empty_launches}
            ordinary, dependent = map(min, timer.race(samples, _GAP_ROUNDS).values())
            gap_us = 0.0 if timer.includes_host else ordinary - dependent
            if not 0 < gap_us < _MAX_GAP_US:  # disturbed, so the next runoff measures it again
                return min(max(0.0, gap_us), _MAX_GAP_US)
            _gaps_us[self._device] = gap_us
        return _gaps_us[self._device]

    def _run(self, sample: Any) -> Span:
        """A sample that the host could not queue in time is taken again, and then made shorter."""
        while not self.includes_host:
            for _ in range(_TRIES):
                with self._gate.closed():
                    span = self._launch(*sample)
                    if not span.start.query():
                        return span
            self.includes_host = self.launches <= _MIN_LAUNCHES
            self.launches = max(_MIN_LAUNCHES, self.launches // 2)
        return self._launch(*sample)

    def _launch(self, calls: Sequence[Callable[[], object]], spaced: bool) -> Span:
        start = stamp()
        for _ in range(self.launches):
            self._turn = (self._turn + 1) % len(calls)
            self._results[self._turn] = calls[self._turn]()
            if spaced:
                self._spacer.add_(1)
        return Span(start, stamp(), self.launches)
