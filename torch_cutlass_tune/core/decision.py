"""Frozen records of what was tried and what was chosen."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from .problem import Problem

Raster = Literal["along_m", "along_n"]
RASTERS: tuple[Raster, ...] = ("along_m", "along_n")
SWIZZLES = (1, 2, 4, 8)

Backend = Literal["cutlass", "aten", "triton"]

Phase = Literal["probe", "warm_start", "ranked", "refinement"]

FailureKind = Literal[
    "build",
    "rejected",
    "launch",
    "crash",
    "timeout",
    "out_of_memory",
    "out_of_bounds",
    "wrong_result",
]
"""docs/search.md says what each means."""


@dataclass(frozen=True)
class Candidate:
    """A kernel with its run-time arguments. The name, and any epilogue, are enough to build it."""

    family: str
    kernel: str
    swizzle: int
    raster: Raster
    split: int = field(default=1, kw_only=True)
    """Above 1, into how many parts K is cut: that of a tile, or for ``streamk`` of a whole row."""

    def __post_init__(self) -> None:
        if self.swizzle not in SWIZZLES or self.raster not in RASTERS:
            raise ValueError(f"no such tile order: swizzle {self.swizzle!r}, {self.raster!r}")
        if type(self.split) is not int or self.split < 1:
            raise ValueError(f"no such split: {self.split!r}")

    def __str__(self) -> str:
        split = f" split {self.split}" if self.split > 1 else ""
        return f"{self.kernel} swizzle {self.swizzle} {self.raster}{split}"


@dataclass(frozen=True)
class Measurement(Candidate):
    """A candidate with its first, rough time, and the phase of the search that proposed it."""

    time_us: float
    phase: Phase = "ranked"

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.family, self.kernel, self.swizzle, self.raster, split=self.split)


@dataclass(frozen=True)
class Finalist:
    """A contestant's times in the final, from which alone the winner is chosen."""

    backend: Backend
    name: str
    time_us: float
    """Launched back to back."""
    spaced_time_us: float
    """With a small ordinary kernel between launches, whose time is included."""
    noise_us: float = 0.0
    """The standard error of ``time_us``."""
    host_us: float = 0.0
    """What one launch costs the host. Measured only where it could decide, and otherwise 0."""


@dataclass(frozen=True)
class Failure:
    name: str
    kind: FailureKind
    detail: str

    @property
    def may_pass(self) -> bool:
        """Whether the machine was to blame, so that another run should try again."""
        return self.kind in ("build", "out_of_memory")


@dataclass(frozen=True)
class Decision:
    """What was chosen for one GEMM, or why it was left to stock Inductor."""

    problem: Problem
    winner: Backend | None
    source: Literal["tuned", "stored", "skipped"]
    reason: str
    candidate: Candidate | None = None
    """Our kernel, if it won."""
    choice: str | None = None
    """The winner's name among ``finalists``."""
    measured: tuple[Measurement, ...] = ()
    finalists: tuple[Finalist, ...] = ()
    failures: tuple[Failure, ...] = ()
    fused: tuple[str, ...] = ()
    """The ops that run in the epilogue of our kernel."""
    alternatives: tuple[Finalist, ...] = ()
    """The times of the GEMM together with the pointwise work after it, fused and not."""
    tuning_seconds: float = 0.0
    """What the search and the runoff took, when they were held. 0 if that is not known."""
    built_by: str = ""
    """Names the toolchain whose binaries were checked, if it is not this machine's."""
    unfinished: bool = False
    """Whether a time limit ended its search, which a later compile takes up again."""
    budget: int | None = None
    """How many candidates its share of the graph's time earned it, if fewer than the cap."""

    @classmethod
    def skipped(cls, problem: Problem, reason: str, failures: tuple[Failure, ...] = ()) -> Decision:
        return cls(problem, None, "skipped", reason, failures=failures)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)
