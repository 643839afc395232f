"""What goes into a build, and what comes out."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Source:
    symbol: str
    text: str
    arch: str
    include_dir: Path
    """The family's own headers. Their contents are part of the binary's key."""


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    registers: int
    spill_bytes: int
    serialised: bool
    """Whether the assembler had to serialise the wgmma instructions."""
    build_seconds: float


class BuildError(RuntimeError):
    """A kernel did not compile, or nothing is installed that could compile it."""
