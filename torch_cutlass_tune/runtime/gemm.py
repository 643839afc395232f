"""What Inductor's generated code imports. It stands alone, since a cached graph is not lowered."""

from __future__ import annotations

import functools
import json
import threading
from collections.abc import Sequence

import msgspec
import torch

from ..core.decision import Decision
from ..core.layouts import Layout
from ..core.problem import Problem
from ..kernels.family import Launch
from ..system import devices, journal
from . import library
from .binaries import Binaries
from .table import Table
from .unfused import Compiled, Unfused

Ints = tuple[int, ...]

_MAX_BOUND = 8192  # sets of addresses and sizes, per GEMM: many layers times many sizes
_MAX_ROUTES = 1024  # sizes per GEMM


def restore(decision: str) -> None:
    """List a graph's decision in ``decisions()``, also when the graph came from a cache."""
    journal.restore(msgspec.convert(json.loads(decision), Decision))


class Gemm:
    """A tuned GEMM, called as ``gemm(*inputs, *other_outputs, out=last_output)``.

    With dynamic shapes, a call also gives its problem's ``sizes``, and the ``symbols`` that any
    ``unfused`` code takes. Only the first call may wait for a build or a timing. What the kernels
    cannot take runs as that code, or else on ATen.
    """

    def __init__(self, table: str, unfused: Compiled | None = None) -> None:
        self._table = msgspec.json.decode(table, type=Table)
        call, first = self._table.call, self._table.buckets[0].problem
        self._library = library.op_for(call, first.dtype) if call else library.fallback_for(first)
        self._unfused = Unfused(unfused, len(first.inputs())) if unfused else None
        self._binaries = {
            bucket: Binaries(
                bucket.candidate, bucket.problem, bucket.built_by, is_steady=self._table.is_steady
            )
            for bucket in self._table.buckets
            if bucket.candidate is not None
        }
        self._load_all = functools.cache(self._load_on)
        self._route = functools.lru_cache(_MAX_ROUTES)(self._find_route)
        # Making tensor maps costs several launches' worth of host time, so they are kept.
        self._bound: dict[tuple[object, ...], Launch | None] = {}

    def __call__(
        self, *tensors: torch.Tensor, out: torch.Tensor, sizes: Ints = (), symbols: Ints = ()
    ) -> None:
        key: tuple[object, ...]
        key = (*[x.data_ptr() for x in tensors], out.data_ptr(), devices.reserved_sms())
        if sizes:  # any thread may need the library, which its first call starts
            key += (sizes, threading.get_ident())
        if (launch := self._bound.get(key)) is None and key not in self._bound:
            if len(self._bound) >= _MAX_BOUND:
                self._bound.clear()
            launch = self._bound[key] = self._bind(tensors, out, sizes)
            if launch and self._unfused:
                self._unfused.warm_up(symbols, (*tensors, out))
        if launch is not None:
            launch(devices.current_stream(out.get_device()))
        elif self._unfused:
            self._unfused.run(symbols, (*tensors, out))
        else:
            self._library(*tensors, out=out)

    def _load_on(self, device: torch.device) -> bool:
        """Whether all could be loaded. Done in the first call, so that no later size waits."""
        launchers = [x.launcher(bucket.problem, device) for bucket, x in self._binaries.items()]
        return None not in launchers

    def _bind(
        self, tensors: Sequence[torch.Tensor], out: torch.Tensor, sizes: Ints
    ) -> Launch | None:
        library.initialise(out.device)
        is_loaded, launch = self._load_all(out.device), None
        if out.is_contiguous() and (to := self._route(sizes, out.device, devices.reserved_sms())):
            (binaries, problem), addresses = to, [x.data_ptr() for x in (*tensors, out)]
            if _lie_as_planned(tensors, problem):
                launch = binaries.bind(problem, out.device, addresses)
        if launch is None and is_loaded and not sizes:
            fault = "its operands do not lie in memory as they did at compile time"
            journal.warn_once(f"{self._table.buckets[0].problem} runs on ATen, because {fault}")
        return launch

    def _find_route(
        self, sizes: Ints, device: torch.device, reserved_sms: int | None
    ) -> tuple[Binaries, Problem] | None:
        """``reserved_sms`` is part of the cache's key: with fewer SMs, a kernel may not fit."""
        gpu = devices.gpu_of(device)
        found = None if isinstance(gpu, str) else self._table.look_up(sizes, gpu)
        return found and (self._binaries[found[0]], found[1])


def _lie_as_planned(tensors: Sequence[torch.Tensor], problem: Problem) -> bool:
    """A fusion's tensors may have any shape. Like Inductor, it trusts their planned strides."""
    if problem.epilogue:
        return True
    for tensor, x in zip(tensors, problem.inputs(), strict=True):
        strides = zip(x.shape, Layout.of(tensor).as_operand().strides, x.strides, strict=True)
        has_shape = x.role == "side" or (1, *tensor.shape)[-3:] == x.shape
        if not has_shape or any(size > 1 and found != wanted for size, found, wanted in strides):
            return False
    return True
