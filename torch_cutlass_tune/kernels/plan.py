"""A launch as data: all of it but the addresses of its tensors.

``binder.py`` runs it. For a C++ wrapper it is written out, and any of its integers may then be a
``Formula``.
"""

from __future__ import annotations

from dataclasses import dataclass

from ..core.problem import ALIGNMENT_BYTES
from .formula import Formula

WORKSPACE = -1
"""Stands for the workspace among a launch's tensors."""


@dataclass(frozen=True)
class Geometry:
    grid: tuple[int, int, int]
    cluster: tuple[int, int, int]
    threads: int
    shared_bytes: int


@dataclass(frozen=True)
class Pointer:
    tensor: int
    """Its place among the problem's inputs and outputs, or ``WORKSPACE``."""
    offset: int = 0
    """In bytes."""
    alignment: int = ALIGNMENT_BYTES


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor. Reads outside ``sizes`` give zeros, and writes there are dropped."""

    start: Pointer
    sizes: tuple[int, int, int]
    """Innermost first."""
    strides: tuple[int, int]
    """Of the outer two, in elements."""
    box: tuple[int, int, int]
    element_bytes: int
    is_swizzled: bool = True
    """In shared memory, over the box's inner size."""
    tf32: bool = False
    """Whether loads round to TF32, where the tensor cores would cut the bits off."""


@dataclass(frozen=True)
class Arguments:
    """A launch's one argument."""

    scalars: bytes
    """The whole struct, with zeros where an address or a tensor map goes."""
    fields: tuple[tuple[int, Pointer | TensorMap], ...]
    """Each with its offset in the struct."""
    formulas: tuple[tuple[int, str, Formula], ...] = ()
    """Likewise, for scalars that depend on a call's sizes, each with its type in C++."""


@dataclass(frozen=True)
class LaunchPlan:
    kernels: tuple[tuple[str, Geometry], ...]
    """By their symbols in one binary. They run in turn, with the same argument."""
    arguments: Arguments
    workspace_bytes: int = 0
    """Each launch gets this much of its own, which may hold anything."""
