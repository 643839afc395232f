"""What all kernels have in common: a dtype, a layout, and tiles that cover the output."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ..core.decision import Raster
from ..core.problem import Problem
from ..core.weights import BLOCK
from .elements import ELEMENTS

Order = tuple[int, Raster]
"""A swizzle and a raster order."""


@dataclass(frozen=True)
class Tiling:
    element: str
    """A key of ``ELEMENTS``."""
    layout: str
    """As ``operands.layout`` gives it."""
    tile_m: int
    tile_n: int
    tile_k: int
    cluster_m: int
    cluster_n: int
    schedule: str

    @property
    def label(self) -> str:
        """These fields, as a kernel's name spells them."""
        return (
            f"{self.element}_{self.layout}_{self.tile_m}x{self.tile_n}x{self.tile_k}"
            f"_{self.cluster_m}x{self.cluster_n}_{self.schedule}"
        )

    @property
    def kind(self) -> tuple[object, ...]:
        """Kernels of a family that agree in this differ only by degree: in tile and cluster."""
        return (self.schedule,)

    @property
    def a_k_major(self) -> bool:
        return self.layout[0] == "t"

    @property
    def b_k_major(self) -> bool:
        return self.layout[1] == "n"

    @property
    def pingpong(self) -> bool:
        return self.schedule == "pingpong"

    @property
    def dependent_launch(self) -> bool:
        """Whether it starts while the kernel before it ends, and waits for that one by itself."""
        return True

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def accumulators(self) -> int:
        """On Hopper, the registers per consumer thread that hold the output tile."""
        return self.tile_m * self.tile_n // (128 if self.pingpong else 256)

    @property
    def k_bytes(self) -> int:
        """Of one row of a stage."""
        return self.tile_k * ELEMENTS[self.element].size

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.tile_n) * self.k_bytes

    @property
    def block_scale_bytes(self) -> int:
        """At most, in a stage."""
        has_blocks = ELEMENTS[self.element].blocks is not None
        return has_blocks * (self.tile_m + self.tile_n) * 4 * self.tile_k // BLOCK

    @property
    def needs_extended_atoms(self) -> bool:
        """The wgmma atoms of other widths are in a second header, which is slow to parse."""
        return self.tile_n not in (8, 16, 32, 64, 96, 128, 192, 256)

    def rows_loaded(self, problem: Problem) -> int:
        """The rows of A's tile that are filled."""
        return self.tile_m

    def cluster_is_busy(self, problem: Problem) -> bool:
        """Whether the last block of a cluster has anything to compute."""
        rows, columns = self.tile_m * (self.cluster_m - 1), self.tile_n * (self.cluster_n - 1)
        return problem.m > rows and problem.n > columns

    def grid(self, problem: Problem) -> tuple[int, int]:
        """How many clusters' tiles cover one output matrix, along M and along N."""
        return (
            -(-problem.m // (self.tile_m * self.cluster_m)),
            -(-problem.n // (self.tile_n * self.cluster_n)),
        )

    def items(self, problem: Problem) -> int:
        """The number of clusters' tiles in the whole problem."""
        along_m, along_n = self.grid(problem)
        return problem.batch * along_m * along_n

    def items_of_parts(self, problem: Problem) -> list[int]:
        return [self.items(part.widened) for part in problem.parts]

    def clusters(self, problem: Problem, sms: int) -> int:
        """How many clusters run at once, with one block to an SM."""
        return max(1, min(self.items(problem), sms // self.cluster_size))

    def distinct_orders(
        self, widths: Mapping[Order, int], problem: Problem, sms: int
    ) -> list[Order]:
        """Those that differ in which tiles run together, given the width of band that each gets."""
        along_m, along_n = self.grid(problem)
        if min(along_m, along_n) == 1 or along_m * along_n <= self.clusters(problem, sms):
            return sorted(widths)[:1]
        first = {(widths[order], order[1]): order for order in sorted(widths, reverse=True)}
        return sorted(first.values())


LABEL = rf"({'|'.join(ELEMENTS)})_([tn][tn])_(\d{{2,3}})x(\d{{1,3}})x(\d{{2,3}})_([12])x([12])"
"""Matches ``Tiling.label`` up to the schedule."""
