"""A GEMM whose sizes vary, in generated code: each call goes to the winner of its bucket."""

from __future__ import annotations

import functools
import json
import threading
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

from ..core.calls import Call
from ..core.decision import Candidate
from ..core.layouts import Layout
from ..core.problem import Problem
from ..kernels import FAMILIES
from ..kernels.family import Launch
from ..system import devices
from . import library
from .static import Binaries

AXES = ("m", "k", "n", "batch")

_MAX_BOUND = 8192  # of addresses and sizes, per GEMM: many layers times many sizes
_MAX_ROUTES = 1024  # sizes per GEMM
_MAX_RATIO = 2  # of a size to the tuned one; beyond it, the contest says nothing
FILLS_THE_GPU = 2048  # a kernel that wins at this size is taken for any larger one


@dataclass(frozen=True)
class Bucket:
    limit: int
    """The largest size that it serves, unless it is the last."""
    problem: Problem
    """What was tuned."""
    candidate: Candidate | None
    """``None`` stands for ATen."""
    built_by: str = ""

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Bucket:
        candidate = fields["candidate"] and Candidate(**fields["candidate"])
        problem = Problem.from_dict(fields["problem"])
        return cls(fields["limit"], problem, candidate, fields.get("built_by", ""))


def spec_of(
    call: Call, roles: Sequence[str], axis: str, buckets: Sequence[Bucket], *, has_library: bool
) -> str:
    """Without ``has_library``, ATen gets only what no kernel can run."""
    fields = {"roles": roles, "axis": axis, "has_library": has_library}
    return json.dumps({"call": asdict(call), **fields, "buckets": list(map(asdict, buckets))})


class DynamicGemm:
    """Called with the tensors in the order of their roles. It never builds or times in a call."""

    def __init__(self, spec: str) -> None:
        fields = json.loads(spec)
        self._call = Call(**fields["call"])
        self._roles, self._axis = fields["roles"], fields["axis"]
        self._has_library = fields["has_library"]
        self._buckets = list(map(Bucket.from_dict, fields["buckets"]))
        self._library = library.op_for(self._call, self._roles, self._buckets[0].problem.dtype)
        self._binaries = {
            bucket.limit: Binaries(bucket.candidate, bucket.problem, bucket.built_by)
            for bucket in self._buckets
            if bucket.candidate is not None
        }
        self._load_all = functools.cache(self._load_on)
        self._route = functools.lru_cache(_MAX_ROUTES)(self._find_route)
        self._bound: dict[tuple[object, ...], Launch | None] = {}

    def __call__(self, *tensors: torch.Tensor, out: torch.Tensor) -> None:
        key = (
            *[(tensor.data_ptr(), tensor.shape, tensor.stride()) for tensor in tensors],
            out.data_ptr(),
            devices.reserved_sms(),
            threading.get_ident(),  # each thread's first call starts the library for it
        )
        try:
            launch = self._bound[key]
        except KeyError:
            if len(self._bound) >= _MAX_BOUND:
                self._bound.clear()
            launch = self._bound[key] = self._bind(tensors, out)
        if launch is None:
            self._library(*tensors, out=out)
        else:
            launch(devices.current_stream(out.get_device()))

    def _load_on(self, device: torch.device) -> None:
        """In the first call, so that no later size waits for a build or for the driver."""
        for bucket in self._buckets:
            if bucket.candidate is not None:
                self._binaries[bucket.limit].launcher(bucket.problem, device)

    def _bind(self, tensors: Sequence[torch.Tensor], out: torch.Tensor) -> Launch | None:
        library.initialise(out.device)
        layouts = tuple(Layout.of(tensor, tensor.data_ptr()) for tensor in tensors)
        route = self._route(layouts, out.device, devices.reserved_sms())
        if route is None or not out.is_contiguous():
            return None
        binaries, problem = route
        at = {role: tensor.data_ptr() for role, tensor in zip(self._roles, tensors, strict=True)}
        inputs = at.values() if problem.epilogue else (at["a"], at["b"], at.get("bias", 0))
        return binaries.bind(problem, out.device, (*inputs, out.data_ptr()))

    def _find_route(
        self, layouts: Sequence[Layout], device: torch.device, reserved_sms: int | None
    ) -> tuple[Binaries, Problem] | None:
        """``None`` stands for ATen. A split of K may not fit once SMs are reserved."""
        self._load_all(device)
        by_role = dict(zip(self._roles, layouts, strict=True))
        if self._call.refusal(by_role):
            return None
        problem, gpu = self._call.problem(by_role), devices.gpu_of(device)
        size = getattr(problem, self._axis)
        bucket = next((b for b in self._buckets if size <= b.limit), self._buckets[-1])
        if bucket.candidate is None or isinstance(gpu, str):
            return None
        if self._has_library and library.can_run(problem) and not self._is_near(problem, bucket):
            return None
        if not FAMILIES[bucket.candidate.family].can_run(bucket.candidate, problem, gpu):
            return None
        return self._binaries[bucket.limit], problem

    def _is_near(self, problem: Problem, bucket: Bucket) -> bool:
        for axis in AXES:
            size, tuned = getattr(problem, axis), getattr(bucket.problem, axis)
            if axis == self._axis:
                if size > _MAX_RATIO * bucket.limit and tuned < FILLS_THE_GPU:
                    return False
            elif not tuned / _MAX_RATIO <= size <= tuned * _MAX_RATIO:
                return False
        return True
