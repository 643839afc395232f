"""Names this package's code and toolchain, so that nothing cached outlives a change to them."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from pathlib import Path

from ..build import pool
from ..core.problem import Gpu
from ..core.settings import Settings
from ..search import generator
from ..system.files import digest

_ROOT = Path(__file__).parent.parent


@functools.cache
def kernels() -> str:
    """The hash of the kernels, and of the code that builds and launches them."""
    return _digest_of(path for path in _files() if _shapes_kernels(path))


@functools.cache
def tuner() -> str:
    """The hash of all the rest."""
    return _digest_of(path for path in _files() if not _shapes_kernels(path))


def sources() -> str:
    return digest([kernels(), tuner()])


def toolchain(gpu: Gpu, settings: Settings) -> str:
    """Only that of the families in the race, so that installing another compiler costs nothing."""
    families = generator.families(gpu, settings.search)
    return "; ".join(pool.version(family.compiler, gpu.arch, settings) for family in families)


def _files() -> list[Path]:
    return [path for pattern in ("*.py", "*.cuh") for path in _ROOT.rglob(pattern)]


def _shapes_kernels(path: Path) -> bool:
    return path.relative_to(_ROOT).parts[0] in ("kernels", "build")


def _digest_of(paths: Iterable[Path]) -> str:
    return digest({path.relative_to(_ROOT).as_posix(): path.read_text("utf-8") for path in paths})
