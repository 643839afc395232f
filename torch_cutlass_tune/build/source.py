"""What goes into a build, and what comes out."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Compiler = Literal["nvrtc", "nvcc"]


@dataclass(frozen=True)
class Source:
    symbol: str
    text: str
    arch: str
    include_dir: Path
    """The family's own headers. Those that ``text`` reaches are part of the binary's key."""
    compiler: Compiler = "nvrtc"


@dataclass(frozen=True)
class Binary:
    code: bytes
    """A cubin from NVRTC, or a shared library from nvcc."""
    registers: int
    spill_bytes: int
    serialised: bool
    """Whether the assembler had to serialise the wgmma instructions, or add a wait for them."""
    build_seconds: float

    @classmethod
    def from_report(cls, code: bytes, report: str, build_seconds: float) -> Binary:
        """``report`` is what ``ptxas -v`` printed."""

        def largest(pattern: str) -> int:
            return max(map(int, re.findall(pattern, report)), default=0)

        return cls(
            code,
            registers=largest(r"Used (\d+) registers"),
            spill_bytes=largest(r"(\d+) bytes spill stores"),
            serialised="wgmma.mma_async instructions are serialized" in report
            or "warpgroup.wait is injected" in report,
            build_seconds=build_seconds,
        )


def without_comments(code: str) -> str:
    """C++ less its line comments and blank lines, which leaves what the compiler reads."""
    bare = re.sub(r'("(?:\\.|[^"\\\n])*")|//.*', r"\1", code)
    return "\n".join(filter(None, map(str.rstrip, bare.splitlines())))


class BuildError(RuntimeError):
    """A kernel did not compile, or nothing is installed that could compile it."""


class RejectedError(BuildError):
    """This source gives no usable kernel with this toolchain, so another try would be wasted."""
