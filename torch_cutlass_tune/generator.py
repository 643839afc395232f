"""Families x swizzles x raster orders, ranked for one problem before anything is compiled."""

from __future__ import annotations

import re
from collections import Counter

from .decision import Candidate
from .kernels import FAMILIES
from .problem import Gpu, Problem
from .settings import Search

DEFAULT_BUDGET = 24
"""Candidates timed per problem when ``cutlass_max_profiling_configs`` is ``None``."""

# The model errs more between kernels than between one kernel's tile orders, so under a cap
# another kernel is a better bet than one more order of the same.
_REPEAT_PENALTY = 1.02


def refusal(problem: Problem, gpu: Gpu) -> str | None:
    """Why no family can run the problem, if none can."""
    reasons = [family.refusal(problem, gpu) for family in FAMILIES.values()]
    return None if None in reasons else "; ".join(map(str, reasons))


def rank(problem: Problem, gpu: Gpu, search: Search) -> list[Candidate]:
    """Every candidate that can run and is allowed, most promising first. The cap is not applied."""
    estimates = [
        (candidate, time_us)
        for family in FAMILIES.values()
        if family.refusal(problem, gpu) is None
        for candidate, time_us in family.estimates(problem, gpu, search.swizzles)
        if _allowed(candidate.kernel, search)
    ]
    repeats: Counter[str] = Counter()
    scores = {}
    for candidate, time_us in sorted(estimates, key=lambda estimate: estimate[1]):
        scores[candidate] = time_us * _REPEAT_PENALTY ** repeats[candidate.kernel]
        repeats[candidate.kernel] += 1
    return sorted(scores, key=scores.__getitem__)


def shortlist(problem: Problem, gpu: Gpu, search: Search) -> list[Candidate]:
    """The candidates that tuning times."""
    return rank(problem, gpu, search)[: DEFAULT_BUDGET if search.cap is None else search.cap]


def _allowed(kernel: str, search: Search) -> bool:
    if search.allow_regex and not re.search(search.allow_regex, kernel):
        return False
    return not (search.deny_regex and re.search(search.deny_regex, kernel))
