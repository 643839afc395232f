"""The kernel families. A new one is a folder here and an entry in ``FAMILIES``."""

import functools

from ..build.source import Source
from ..core.decision import Candidate
from ..core.problem import Problem
from .collective import CollectiveFamily
from .cute import CuteFamily
from .family import Family
from .tiling import Tiling

FAMILIES: dict[str, Family] = {family.name: family for family in (CuteFamily(), CollectiveFamily())}


def source_of(candidate: Candidate, problem: Problem) -> Source:
    return FAMILIES[candidate.family].source(candidate.kernel, problem)


@functools.lru_cache(maxsize=4096)
def tiling_of(candidate: Candidate) -> Tiling:
    return FAMILIES[candidate.family].tiling(candidate.kernel)
