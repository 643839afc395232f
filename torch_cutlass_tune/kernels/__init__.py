"""The kernel families. A new one is a folder here and an entry in ``FAMILIES``."""

import functools

from ..build.source import Source
from ..decision import Candidate
from .collective import CollectiveFamily
from .cute import CuteFamily
from .family import Family
from .tiling import Tiling

FAMILIES: dict[str, Family] = {family.name: family for family in (CuteFamily(), CollectiveFamily())}


def source_of(candidate: Candidate) -> Source:
    return FAMILIES[candidate.family].source(candidate.kernel)


@functools.lru_cache(maxsize=4096)
def tiling_of(candidate: Candidate) -> Tiling:
    return FAMILIES[candidate.family].tiling(candidate.kernel)
