"""What ``tune`` works through: a record's items and shapes, behind one interface."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import asdict, dataclass

import torch
import torch.nn.functional as F

from ..core.decision import Decision
from ..store.record import Item
from ..system import journal
from ..system.files import digest
from .shapes import Shape
from .workloads import OPS


@dataclass(frozen=True)
class Task:
    name: str
    identity: str
    """The same in every process."""
    hold: Callable[[torch.device], list[Decision]]

    @classmethod
    def of(cls, what: Item | Shape) -> Task:
        if isinstance(what, Shape):
            return cls(str(what), digest(asdict(what)), functools.partial(_compile, what))
        return cls(str(what.problem), what.identity, functools.partial(_replay, what))


def _replay(item: Item, device: torch.device) -> list[Decision]:
    from ..lowering.replay import hold  # imports Inductor, which takes seconds

    return hold(item, device)


@torch.no_grad()
def _compile(shape: Shape, device: torch.device) -> list[Decision]:
    """Through ``torch.compile``, whose passes may pad the GEMM or find work to fuse."""
    from ..lowering.arms import max_autotune_options

    op, random = OPS[shape.op], functools.partial(torch.randn, device=device)
    inputs = [*op.inputs(shape.case, random), *([random(shape.n).bfloat16()] * shape.bias)]
    inputs = [x.to(getattr(torch, shape.dtype)) if x.dtype == torch.bfloat16 else x for x in inputs]
    # A cached graph would pass over the store, which may be another than it was made with.
    options = max_autotune_options() | {"cutlass_tune_enabled": True, "fx_graph_cache": False}
    torch.compiler.reset()
    listed = len(journal.decisions())
    function = _with_bias if shape.bias else op.function
    torch.compile(function, dynamic=False, options=options)(*inputs)
    return journal.decisions()[listed:]


def _with_bias(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return F.linear(x, weight, bias)
