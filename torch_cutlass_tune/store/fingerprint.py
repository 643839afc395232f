"""Hashes of our code and toolchain, so that nothing cached outlives a change that matters to it.

Comments, docstrings and blank lines do not matter.
"""

from __future__ import annotations

import functools
import re
from pathlib import Path

from ..build import pool
from ..build.source import without_comments
from ..core.problem import Gpu
from ..core.settings import Settings
from ..search import generator
from ..system.files import digest

_ROOT = Path(__file__).parent.parent

# A docstring, a string to be kept, or a comment. Parsing the files would take a second.
_PYTHON = re.compile(
    r'^ *"""(?s:.*?)"""$|("""(?s:.*?)"""|"(?:\\.|[^"\\])*"|\'(?:\\.|[^\'\\])*\')|#.*', re.M
)


@functools.cache
def kernels() -> str:
    """Of the kernels, and of the code that builds and launches them."""
    return _digest_of("kernels", "build")


@functools.cache
def tuner() -> str:
    """Of the code that searches, times and decides."""
    return _digest_of("core", "search", "profiler", "tuning")


def graphs() -> str:
    """Of all that shapes a compiled graph."""
    return digest(
        [kernels(), tuner(), _digest_of("system", "store", "config", "runtime", "lowering")]
    )


def toolchain(gpu: Gpu, settings: Settings) -> str:
    """Only that of the families in the race, so that installing another compiler costs nothing."""
    families = generator.families(gpu, settings.search)
    return "; ".join(pool.version(family.compiler, gpu.arch, settings) for family in families)


def _digest_of(*folders: str) -> str:
    readers = {".py": python_code, ".cuh": without_comments, ".h": without_comments}
    return digest(
        {
            path.relative_to(_ROOT).as_posix(): readers[path.suffix](path.read_text("utf-8"))
            for folder in folders
            for path in (_ROOT / folder).rglob("*")
            if path.suffix in readers
        }
    )


def python_code(text: str) -> str:
    """Less its docstrings, comments and blank lines."""
    return "\n".join(filter(None, map(str.rstrip, _PYTHON.sub(r"\1", text).splitlines())))
