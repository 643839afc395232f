"""How contestants are timed: many launches to a sample, interleaved, medians."""

from __future__ import annotations

import abc
import contextlib
import functools
import random
import statistics
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from ..search.drift import without_drift
from ..search.shares import busy_us

Inputs = TypeVar("Inputs")
Key = TypeVar("Key", bound=Hashable)

_MIN_LAUNCHES = 3
_MAX_LAUNCHES = 256
_HOST_LAUNCHES = 16  # too few in a row to fill the driver's queue


def guess_us(flops: float, bytes_moved: float) -> float:
    """About how long a good kernel takes on Hopper."""
    return busy_us(flops, bytes_moved) + 3


def launches_per_sample(sample_us: float, flops: float, bytes_moved: float, sets: int) -> int:
    """How many launches fill about ``sample_us`` on Hopper, in whole turns through the sets."""
    launches = round(sample_us / guess_us(flops, bytes_moved))
    launches = min(max(launches, _MIN_LAUNCHES), _MAX_LAUNCHES)
    return -(-launches // sets) * sets


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # always the same, since cuBLAS keeps a workspace for each


def stamp() -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


class Span(NamedTuple):
    """Launches between two CUDA events."""

    start: Any
    end: Any
    launches: int


class Timer(abc.ABC, Generic[Inputs]):
    """Times calls that rotate through ``sets`` of inputs, ``launches`` calls to a sample."""

    def __init__(self, sets: Sequence[Inputs], launches: int, device: torch.device) -> None:
        self._sets = sets
        self.launches = launches
        self._device = device
        self._spacer = torch.zeros(1024, device=device)
        self.includes_host = False
        """Whether the GPU had to wait for the host, as under ``CUDA_LAUNCH_BLOCKING``."""

    @contextlib.contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        stream = _side_stream(self._device)
        stream.wait_stream(torch.cuda.current_stream(self._device))
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(stream):
                yield
        finally:
            stream.synchronize()

    @abc.abstractmethod
    def prepare(self, bind: Callable[[Inputs], Callable[[], object]], *, spaced: bool) -> Any:
        """One contestant's sample. ``spaced`` puts a small ordinary kernel after each launch."""

    def launch_gap_us(self) -> float:
        """By how much this timer's ordinary launches take longer than those of a CUDA graph."""
        return 0.0

    @abc.abstractmethod
    def _run(self, sample: Any) -> Span:
        """Queues the sample on the current stream."""

    def _warmed_up(
        self, bind: Callable[[Inputs], Callable[[], object]]
    ) -> list[Callable[[], object]]:
        """A call for each set. Compiling, loading and most failures happen here."""
        calls = [bind(inputs) for inputs in self._sets]  # Triton fixes its stream here
        calls[0]()
        self._spacer.add_(1)
        return calls

    def host(
        self, binds: Mapping[Key, Callable[[Inputs], Callable[[], object]]], rounds: int
    ) -> dict[Key, float]:
        """Microseconds in which the host makes one launch, in the least disturbed round."""
        seconds: dict[Key, list[float]] = {key: [] for key in binds}
        with self._on_side_stream():
            calls = {key: bind(self._sets[0]) for key, bind in binds.items()}
            for _ in range(rounds):
                for key, call in calls.items():
                    start = time.perf_counter()
                    for _ in range(_HOST_LAUNCHES):
                        call()
                    seconds[key].append(time.perf_counter() - start)
                    torch.cuda.current_stream().synchronize()
        return {key: min(times) * 1e6 / _HOST_LAUNCHES for key, times in seconds.items()}

    def compare(self, samples: Mapping[Key, Any], rounds: int) -> dict[Key, float]:
        """Median microseconds per launch, at one and the same clock."""
        steady = without_drift(self.race(samples, rounds))
        return {key: statistics.median(times) for key, times in steady.items()}

    def race(self, samples: Mapping[Key, Any], rounds: int) -> dict[Key, list[float]]:
        """Microseconds per launch, in each round.

        The card throttles under load, so only times taken in turns compare. Every round runs each
        sample once, in a new order. The times are read when all rounds have run.
        """
        order = list(samples)
        shuffle = random.Random(0).shuffle
        spans: dict[Key, list[Span]] = {key: [] for key in order}
        with self._on_side_stream():
            for sample in samples.values():
                self._run(sample)  # the first run uploads a graph, or allocates outputs
            for _ in range(rounds):
                shuffle(order)
                for key in order:
                    spans[key].append(self._run(samples[key]))
        return {
            key: [start.elapsed_time(end) * 1000 / launches for start, end, launches in own]
            for key, own in spans.items()
        }
