"""The kernel families. A new one is a folder here and an entry in ``FAMILIES``."""

from .collective import CollectiveFamily
from .cute import CuteFamily
from .family import Family

FAMILIES: dict[str, Family] = {family.name: family for family in (CuteFamily(), CollectiveFamily())}
