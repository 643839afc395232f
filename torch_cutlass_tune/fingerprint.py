"""Names this package's code and toolchain, so that nothing cached outlives a change to them."""

from __future__ import annotations

import functools
from pathlib import Path

from . import generator
from .build import pool
from .files import digest
from .problem import Gpu
from .settings import Settings


@functools.cache
def sources() -> str:
    root = Path(__file__).parent
    paths = (path for pattern in ("*.py", "*.cuh") for path in root.rglob(pattern))
    return digest({path.relative_to(root).as_posix(): path.read_text("utf-8") for path in paths})


def toolchain(gpu: Gpu, settings: Settings) -> str:
    """Only that of the families in the race, so that installing another compiler costs nothing."""
    families = generator.families(gpu, settings.search)
    return "; ".join(pool.version(family.compiler, gpu.arch, settings) for family in families)
