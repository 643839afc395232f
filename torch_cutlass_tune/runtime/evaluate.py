"""A fused problem in torch's own ops: the reference for its kernels, and their fallback."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch

from ..core.epilogue import ROUNDINGS, SOURCES, Epilogue, Input, Step
from ..core.problem import Problem

Block = tuple[slice, slice, slice]
"""Of batches, rows and columns."""


def operands_of(problem: Problem, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A and each weight as batches of matrices, from the tensors that a kernel is handed."""
    assert problem.epilogue is not None
    batch, m, n, k = problem.batch, problem.m, problem.n, problem.k
    views = [
        tensors[0].as_strided((batch, m, k), problem.a.strides),
        tensors[1].as_strided((batch, k, n), problem.b.strides),
    ]
    if second := problem.epilogue.second_b:
        views.append(_view(tensors[2], second, batch * k, n))
    return views


def inputs_of_block(
    problem: Problem, tensors: Sequence[torch.Tensor], block: Block
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The products, in float32 or int32, and the side inputs."""
    assert problem.epilogue is not None
    batches, rows, cols = block
    a, *weights = operands_of(problem, tensors)
    products = [_multiply(a[batches, rows], b[batches, :, cols]) for b in weights]
    total = problem.batch * problem.m
    numbers = torch.arange(total, device=a.device).view(problem.batch, problem.m)[batches, rows]
    sides = [
        _view(tensor, side, total, problem.n)[numbers // side.period, numbers % side.period, cols]
        for tensor, side in zip(tensors[1 + len(weights) :], problem.epilogue.sides, strict=True)
    ]
    return products, sides


def stores_of(problem: Problem, outputs: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    """The parts of the outputs that ``Epilogue.stores`` lists, as batches of matrices."""
    for output in outputs:
        yield from output.view(problem.batch, problem.m, -1).split(problem.n, dim=2)


def results(
    epilogue: Epilogue,
    products: Sequence[torch.Tensor],
    sides: Sequence[torch.Tensor],
    disturb: Callable[[int, Step, torch.Tensor], torch.Tensor] | None = None,
) -> list[torch.Tensor]:
    """Each store's values in float32 or int32. ``disturb`` may change what each step gives."""
    steps = epilogue.parsed
    stored = [step for _, step in epilogue.stores]
    last_use = {arg: place for place, step in enumerate(steps) for arg in step.args}
    values: dict[int, torch.Tensor] = {}
    for place, step in enumerate(steps):
        if step.op == "constant":
            value = torch.full((), step.number, device=products[0].device, dtype=torch.float64)
        elif step.op in SOURCES:
            value = (products if step.op == "product" else sides)[int(step.number)]
        else:
            value = _apply(step.op, *(values[arg] for arg in step.args))
        values[place] = disturb(place, step, value.float()) if disturb else value.float()
        for arg in set(step.args):
            if last_use[arg] == place and arg not in stored:
                del values[arg]
    return [
        products[int(steps[step].number)]
        if dtype == "int32"
        else values[step].expand_as(products[0])
        for dtype, step in epilogue.stores
    ]


def run(problem: Problem, tensors: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
    """Does what the fused kernel does, slowly."""
    assert problem.epilogue is not None
    whole = (slice(None),) * 3
    with torch.autocast(tensors[0].device.type, enabled=False):
        inputs = inputs_of_block(problem, tensors, whole)
    values = results(problem.epilogue, *inputs)
    for store, value in zip(stores_of(problem, outputs), values, strict=True):
        store.copy_(value)


def _multiply(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if a.dtype == torch.int8:
        return torch.bmm(a.double(), b.double()).long().int()
    if not a.is_cuda or a.dtype == torch.float32:
        return torch.bmm(a.float(), b.float())
    if a.element_size() == 1:
        a, b = a.bfloat16(), b.bfloat16()  # which holds every fp8 value
    return torch.bmm(a, b, out_dtype=torch.float32)


def _view(tensor: torch.Tensor, layout: Input, rows: int, cols: int) -> torch.Tensor:
    shape = (rows // layout.period, layout.period, cols)
    return tensor.as_strided(shape, layout.strides, tensor.storage_offset() + layout.offset)


def _apply(op: str, *args: torch.Tensor) -> torch.Tensor:
    if op in ROUNDINGS:
        return args[0].to(getattr(torch, op))
    if op == "where":
        return torch.where(args[0] != 0, args[1], args[2])
    result: torch.Tensor = getattr(torch, op)(*args)
    return result
