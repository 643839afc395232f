"""What the rest of the package may ask of a kernel family."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from ..build.source import Binary, Compiler, Source
from ..core.decision import Candidate
from ..core.problem import Gpu, Problem
from .plan import LaunchPlan
from .tiling import Tiling

Launch = Callable[[int], None]
"""Enqueues one GEMM on the CUDA stream with the given handle."""


class LaunchError(RuntimeError):
    """The driver refused to load or start a kernel."""


class Launcher(Protocol):
    """A candidate, loaded on one device for one problem."""

    def bind(self, *addresses: int) -> Launch | None:
        """Fix the operands' addresses. ``None`` if they are less aligned than the kernel needs.

        They are those of the problem's ``inputs()``, and then of its ``outputs()``.
        """


class Family(Protocol):
    name: str
    compiler: Compiler
    max_builds: int | None
    """The most kernels that are worth building for one problem, if builds are slow."""
    has_plans: bool
    """Whether it is ``Planned``."""

    def is_default(self, gpu: Gpu) -> bool:
        """Whether it is in the race on this GPU when ``cutlass_tune_families`` is ``None``."""

    def refusal(self, problem: Problem, gpu: Gpu) -> str | None:
        """Why no kernel of this family can run the problem, if none can."""

    def kernels(self, problem: Problem, gpu: Gpu) -> Iterator[str]:
        """Every kernel for the dtype, layout and bias of a large problem, and its smaller kin."""

    def estimates(
        self, problem: Problem, gpu: Gpu, swizzles: Sequence[int]
    ) -> Iterator[tuple[Candidate, float]]:
        """Every distinct candidate that can run, with a predicted time in microseconds."""

    def can_run(self, candidate: Candidate, problem: Problem, gpu: Gpu) -> bool:
        """Whether a candidate that was chosen for other sizes gives the right result. Quick."""

    def splits_k(self, candidate: Candidate) -> bool:
        """Whether several blocks may share the K of one tile."""

    def source(self, kernel: str, problem: Problem | None = None) -> Source:
        """The source of the kernel of that name. ``ValueError`` if there is no such kernel.

        A fused kernel also needs its ``problem``, which holds the epilogue.
        """

    def tiling(self, kernel: str) -> Tiling:
        """The shape of the kernel of that name, by which the search tells which are alike."""

    def load(
        self,
        candidate: Candidate,
        problem: Problem,
        binary: Binary,
        device: int,
        sms: int | None,
        is_steady: bool = False,
    ) -> Launcher:
        """For at most ``sms`` SMs. If it ``is_steady``, no kernel that may still run writes B.

        Raises ``LaunchError`` if the driver refuses, and ``BuildError`` if the system does.
        """


class Planned(Family, Protocol):
    """A family whose launches are data, which a C++ wrapper can hold too."""

    def plan(
        self, candidate: Candidate, problem: Problem, sms: int, all_sms: int, is_steady: bool
    ) -> LaunchPlan:
        """For ``sms`` of a card's ``all_sms``."""
