"""A screen and a bench that look their times up. A string for a time is a kind of failure."""

import math

from torch_cutlass_tune.core.decision import Failure
from torch_cutlass_tune.search.explore import explore
from torch_cutlass_tune.search.runoff import Samples, decide


def _result(contestant, time):
    return Failure(str(contestant), time, "refused") if isinstance(time, str) else time


class RecordedScreen:
    trouble, was_hindered = None, False

    def __init__(self, time_of, time_for=math.inf):
        """The time runs out after ``time_for`` new candidates."""
        self.time_of, self.time_for = time_of, time_for
        self.batches, self.tried, self.prepared = [], [], set()

    def prepare(self, candidates):
        self.prepared.update(candidates)

    def time(self, candidates):
        self.batches.append(list(candidates))
        for candidate in candidates:
            if candidate not in self.tried and len(self.tried) < self.time_for:
                self.tried.append(candidate)
        return {c: _result(c, self.time_of(c)) for c in candidates if c in self.tried}

    def close(self):
        pass

    def binary_of(self, candidate):
        pass


class RecordedBench:
    includes_host = False

    def __init__(self, time_of):
        self.time_of = time_of
        self.screened, self.passes = [], []

    def screen(self, contestants):
        self.screened += contestants
        return {c: _result(c, self.time_of(c)) for c in contestants}

    def final(self, contestants, rounds):
        self.passes.append(list(contestants))
        return {c: self._samples(c, [self.time_of(c) for _ in range(rounds)]) for c in contestants}

    def host(self, contestants):
        return dict.fromkeys(contestants, 1.0)

    def _samples(self, contestant, times):
        if isinstance(times[0], str):
            return _result(contestant, times[0])
        return Samples(times, [time + 2 for time in times])


def tune(plan, rivals, screen, bench):
    return decide(plan, explore(plan, screen), rivals, bench)
