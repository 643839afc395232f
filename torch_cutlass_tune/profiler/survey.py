"""The ``Screen`` of a survey: a few candidates, at one more size of a range.

One binary serves all sizes. So the worker checks only those that it has not passed at another
size of the range, and all are timed in this process.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..core.decision import Candidate, Failure
from ..system import devices
from .bench import in_this_process
from .screen import OUT_OF_MEMORY, WorkerScreen


class SurveyScreen(WorkerScreen):
    def time(self, candidates: Sequence[Candidate]) -> dict[Candidate, float | Failure]:
        failures: dict[Candidate, Failure] = {}
        passed = self._vet_all([c for c in candidates if not self._is_trusted(c)], failures)
        self.close()
        ready = [c for c in candidates if c in passed or self._is_trusted(c)]
        if self.trouble or not ready:
            return dict(failures)
        left_s = self._deadline.left_s
        try:
            with in_this_process(self._workload, self._settings, self.binary_of, left_s) as bench:
                times = bench.screen(ready)
        except RuntimeError as error:
            if not devices.is_out_of_memory(error):
                raise
            self.trouble = OUT_OF_MEMORY
            return dict(failures)
        return {**failures, **{candidate: times[candidate] for candidate in ready}}

    def _is_trusted(self, candidate: Candidate) -> bool:
        return self._checked.get((candidate.kernel, candidate.split), False)
