"""Random tensors, laid out as the graph's own will be."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from ..core.epilogue import FLOAT8, Resize
from ..core.experts import IndexRole
from ..core.layouts import name_of
from ..core.problem import Problem
from ..core.weights import INT4

_MAX_SETS = 128


@dataclass(frozen=True)
class View:
    """A tensor within a named buffer. Operands that share a buffer in the graph share it here."""

    buffer: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    dtype: str | None = None
    """``None`` is the problem's."""

    def resized(self, new: Resize) -> View:
        shape, strides = tuple(map(new, self.shape)), tuple(map(new, self.strides))
        return replace(self, shape=shape, strides=strides, offset=new(self.offset))

    @property
    def end(self) -> int:
        spans = ((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + sum(spans) + 1

    @property
    def distinct_elements(self) -> int:
        return math.prod(s for s, stride in zip(self.shape, self.strides, strict=True) if stride)


@dataclass(frozen=True, eq=False)
class OperandSet:
    buffers: dict[str, torch.Tensor]
    outputs: Sequence[torch.Tensor]

    @property
    def out(self) -> torch.Tensor:
        return self.outputs[0]

    def tensor(self, view: View) -> torch.Tensor:
        buffer = self.buffers[view.buffer]
        return buffer.as_strided(view.shape, view.strides, buffer.storage_offset() + view.offset)

    def address(self, view: View) -> int:
        buffer = self.buffers[view.buffer]
        return buffer.data_ptr() + view.offset * buffer.element_size()


def spread(problem: Problem) -> float:
    """The standard deviation of the random inputs."""
    return problem.k**-0.25


def sets_to_rotate(bytes_touched: int, l2_bytes: int) -> int:
    """Enough sets that each has left L2 before its next turn."""
    return min(_MAX_SETS, -(-2 * l2_bytes // bytes_touched))


def make_sets(
    problem: Problem, views: Iterable[View], device: torch.device, count: int
) -> list[OperandSet]:
    """Up to ``count`` sets: fewer where small views of a large buffer would take gigabytes."""
    outputs = [(shape, getattr(torch, dtype)) for shape, dtype in problem.outputs()]
    return [
        OperandSet(buffers, [torch.empty(s, dtype=dtype, device=device) for s, dtype in outputs])
        for buffers in make_inputs(problem, views, device, count)
    ]


def make_inputs(
    problem: Problem, views: Iterable[View], device: torch.device, count: int
) -> list[dict[str, torch.Tensor]]:
    """The buffers of ``make_sets``, without outputs. The first views are the problem's inputs."""
    views = list(views)
    lengths: dict[str, int] = {}
    dtypes = {}
    for view in views:
        dtypes[view.buffer] = getattr(torch, view.dtype or problem.dtype)
        # Rounded up, so that every set is aligned as a fresh allocation is.
        lengths[view.buffer] = max(lengths.get(view.buffer, 0), -(-view.end // 256) * 256)
    count = max(1, min(count, 2**28 // sum(lengths.values())))

    generator = torch.Generator(device).manual_seed(0)  # the user's random state stays as it is

    def random(length: int, dtype: torch.dtype) -> torch.Tensor:
        if name_of(dtype) in FLOAT8:
            return random(length, torch.bfloat16).to(dtype)
        pool = torch.empty(count, length, dtype=dtype, device=device)
        if dtype == torch.int32 and problem.b_dtype == INT4:
            return pool.random_(-(2**31), 2**31, generator=generator)
        if dtype == torch.int8:
            return pool.random_(-128, 128, generator=generator)
        if dtype.is_floating_point and dtype.itemsize > 1:
            # Real data, since zeros draw less power and so run faster. The product has variance 1.
            return pool.normal_(std=spread(problem), generator=generator)
        return pool.random_(generator=generator) if dtype == torch.bool else pool.fill_(1)

    pools = {name: random(length, dtypes[name]) for name, length in lengths.items()}
    for role, place in problem.indices.items():
        view, values = views[place], _indices(problem, role, generator)
        pools[view.buffer][:, view.offset : view.offset + len(values)] = values
    return [{name: pool[i] for name, pool in pools.items()} for i in range(count)]


def _indices(problem: Problem, role: IndexRole, generator: torch.Generator) -> torch.Tensor:
    """Those of a typical routing."""
    experts, device = problem.experts, generator.device
    assert experts is not None
    sizes = torch.tensor(problem.typical_sizes, device=device)
    if role in ("gather", "scatter"):
        places = torch.randperm(problem.m, generator=generator, device=device)
        return places % experts.gathers_from if role == "gather" else places
    if role == "routes" and experts.routing != "picked":
        return sizes.cumsum(0)
    owners = torch.repeat_interleave(sizes)
    if experts.routing == "picked":
        shuffle = torch.randperm(len(owners), generator=generator.manual_seed(0), device=device)
        owners = owners[shuffle].repeat_interleave(problem.m if role == "lookup" else 1)
    if role == "routes":
        return owners
    return owners % min(problem.full_epilogue.sides[place].period for place in experts.tables)
