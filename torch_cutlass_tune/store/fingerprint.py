"""Hashes of our code and toolchain, so that nothing cached outlives a change that matters to it.

Comments, docstrings and layout do not matter.
"""

from __future__ import annotations

import ast
import functools
from pathlib import Path
from typing import Any

from ..build import pool
from ..build.source import without_comments
from ..core.problem import Gpu
from ..core.settings import Settings
from ..search import generator
from ..system.files import digest

_ROOT = Path(__file__).parent.parent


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
    return digest([kernels(), tuner(), _digest_of("store", "config", "runtime", "lowering")])


def toolchain(gpu: Gpu, settings: Settings) -> str:
    """Only that of the families in the race, so that installing another compiler costs nothing."""
    families = generator.families(gpu, settings.search)
    return "; ".join(pool.version(family.compiler, gpu.arch, settings) for family in families)


def _digest_of(*folders: str) -> str:
    readers = {".py": lambda text: _syntax(ast.parse(text)), ".cuh": without_comments}
    return digest(
        {
            path.relative_to(_ROOT).as_posix(): readers[path.suffix](path.read_text("utf-8"))
            for folder in folders
            for path in (_ROOT / folder).rglob("*")
            if path.suffix in readers
        }
    )


def _syntax(node: Any) -> object:
    """Like ``ast.dump``, less docstrings and the empty parts that differ between Pythons."""
    if isinstance(node, list):
        return [_syntax(x) for x in node if not _is_docstring(x)]
    if isinstance(node, ast.JoinedStr):
        return [_syntax(x) for x in node.values if getattr(x, "value", None) != ""]
    if isinstance(node, ast.AST):
        parts = {name: _syntax(x) for name, x in vars(node).items() if name in node._fields and x}
        return [type(node).__name__, repr(node.value) if isinstance(node, ast.Constant) else parts]
    return repr(node)


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
