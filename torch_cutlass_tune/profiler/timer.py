"""The one timer for every contestant: many launches per CUDA graph, interleaved, medians."""

from __future__ import annotations

import contextlib
import functools
import gc
import random
import statistics
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch

from ..search.drift import without_drift

Inputs = TypeVar("Inputs")
Key = TypeVar("Key", bound=Hashable)

_MIN_LAUNCHES = 3
_MAX_LAUNCHES = 256
_HOST_LAUNCHES, _HOST_ROUNDS = 16, 15  # too few in a row to fill the driver's queue


def guess_us(flops: float, bytes_moved: float) -> float:
    """About how long a good kernel takes on Hopper."""
    return max(flops / 6e8, bytes_moved / 3e6) + 3


def launches_per_sample(sample_us: float, flops: float, bytes_moved: float, sets: int) -> int:
    """How many launches fill about ``sample_us`` on Hopper, in whole turns through the sets."""
    launches = round(sample_us / guess_us(flops, bytes_moved))
    launches = min(max(launches, _MIN_LAUNCHES), _MAX_LAUNCHES)
    return -(-launches // sets) * sets


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # always the same, since cuBLAS keeps a workspace for each


@contextlib.contextmanager
def _capturing() -> Iterator[torch.cuda.CUDAGraph]:
    with contextlib.ExitStack() as afterwards:
        if gc.isenabled():  # collecting some other graph would invalidate this capture
            gc.disable()
            afterwards.callback(gc.enable)
        graph = torch.cuda.CUDAGraph()
        # Capture updates the generator's tensors in place, and the user's own graphs may have
        # made those in inference mode.
        with torch.inference_mode():
            graph.capture_begin(capture_error_mode="thread_local")
        afterwards.callback(graph.capture_end)
        yield graph


class Timer(Generic[Inputs]):
    """Times calls that rotate through ``sets`` of inputs, ``launches`` calls to a sample."""

    def __init__(self, sets: Sequence[Inputs], launches: int, device: torch.device) -> None:
        self._sets = sets
        self._launches = launches
        self._device = device
        self._spacer = torch.zeros(1024, device=device)

    @contextlib.contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        stream = _side_stream(self._device)
        stream.wait_stream(torch.cuda.current_stream(self._device))
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(stream):
                yield
        finally:
            stream.synchronize()

    def capture(self, bind: Callable[[Inputs], Callable[[], object]], *, spaced: bool) -> Any:
        """One sample as a graph. ``spaced`` puts a small ordinary kernel after each launch."""
        with self._on_side_stream():
            calls = [bind(inputs) for inputs in self._sets]  # Triton fixes its stream here
            calls[0]()  # compiling, loading and most failures happen outside the capture
            self._spacer.add_(1)
            results: list[object] = [None] * len(calls)  # kept, so that outputs rotate too

            with _capturing() as graph:
                for launch in range(self._launches):
                    turn = launch % len(calls)
                    results[turn] = calls[turn]()
                    if spaced:
                        self._spacer.add_(1)
        return graph, calls  # the calls own memory that the graph uses

    def host(
        self, binds: Mapping[Key, Callable[[Inputs], Callable[[], object]]]
    ) -> dict[Key, float]:
        """Microseconds in which the host makes one launch, in the least disturbed round."""
        seconds: dict[Key, list[float]] = {key: [] for key in binds}
        with self._on_side_stream():
            calls = {key: bind(self._sets[0]) for key, bind in binds.items()}
            for _ in range(_HOST_ROUNDS):
                for key, call in calls.items():
                    start = time.perf_counter()
                    for _ in range(_HOST_LAUNCHES):
                        call()
                    seconds[key].append(time.perf_counter() - start)
                    torch.cuda.current_stream().synchronize()
        return {key: min(times) * 1e6 / _HOST_LAUNCHES for key, times in seconds.items()}

    def replay(self, sample: Any) -> None:
        with self._on_side_stream(), torch.inference_mode():
            sample[0].replay()

    def compare(self, samples: Mapping[Key, Any], rounds: int) -> dict[Key, float]:
        """Median microseconds per launch, at one and the same clock."""
        steady = without_drift(self.race(samples, rounds))
        return {key: statistics.median(times) for key, times in steady.items()}

    def race(self, samples: Mapping[Key, Any], rounds: int) -> dict[Key, list[float]]:
        """Microseconds per launch, in each round.

        The card throttles under load, so only times taken in turns compare. Every round replays
        each graph once, in a new order, and is queued without a pause.
        """
        order = list(samples)
        shuffle = random.Random(0).shuffle
        events: dict[Key, list[tuple[Any, Any]]] = {key: [] for key in order}
        with self._on_side_stream(), torch.inference_mode():
            for graph, _ in samples.values():
                graph.replay()  # the first replay also uploads the graph
            start = _stamp()
            for _ in range(rounds):
                shuffle(order)
                for key in order:
                    samples[key][0].replay()
                    end = _stamp()
                    events[key].append((start, end))
                    start = end
        return {
            key: [a.elapsed_time(b) * 1000 / self._launches for a, b in pairs]
            for key, pairs in events.items()
        }


def _stamp() -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
