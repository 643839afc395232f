"""What Inductor's generated code imports. It stands alone, since a cached graph is not lowered."""

from __future__ import annotations

import json
from dataclasses import asdict

import torch

from . import devices, evaluate, journal
from .build.pool import build, wait_for
from .build.source import BuildError
from .config.snapshot import current_settings
from .decision import Candidate, Decision
from .kernels import FAMILIES, source_of
from .kernels.family import Launch, Launcher, LaunchError
from .problem import Problem

_MAX_BOUND = 1024  # sets of addresses per GEMM; a model's layers and the allocator need few


def spec_of(problem: Problem, candidate: Candidate, sms: int | None = None) -> str:
    return json.dumps({"problem": asdict(problem), "candidate": asdict(candidate), "sms": sms})


def restore(decision: str) -> None:
    """List a graph's decision in ``decisions()``, also when the graph came from a cache."""
    journal.restore(Decision.from_dict(json.loads(decision)))


class _Tuned:
    """A tuned kernel, with ATen in reserve for operands that it cannot take."""

    def __init__(self, spec: str) -> None:
        fields = json.loads(spec)
        self._problem = Problem.from_dict(fields["problem"])
        self._candidate = Candidate(**fields["candidate"])
        self._sms = fields.get("sms")
        self._family = FAMILIES[self._candidate.family]
        # Rebuilt if the cache has lost it, in parallel with the graph's other kernels.
        self._binary = build(source_of(self._candidate, self._problem), current_settings())
        self._launchers: dict[int, Launcher] = {}
        # Making tensor maps costs several launches' worth of host time, so they are kept.
        self._bound: dict[tuple[int, ...], Launch | None] = {}

    def _bind(self, addresses: tuple[int, ...], device: int, has_layout: bool) -> Launch | None:
        launch, fault = None, "its operands do not lie in memory as they did at compile time"
        try:
            if has_layout:
                launch = self._launcher(device).bind(*addresses)
        except (BuildError, LaunchError) as error:
            fault = str(error)
        if launch is None:
            journal.warn_once(f"{self._problem} runs on ATen, because {fault}")
        if len(self._bound) >= _MAX_BOUND:
            self._bound.clear()
        self._bound[addresses] = launch
        return launch

    def _launcher(self, device: int) -> Launcher:
        if device not in self._launchers:
            self._launchers[device] = self._family.load(
                self._candidate, self._problem, wait_for(self._binary), device, self._sms
            )
        return self._launchers[device]


class Gemm(_Tuned):
    """One tuned GEMM, called as torch's op is: ``gemm([bias,] a, b, out=out)``."""

    def __call__(self, *inputs: torch.Tensor, out: torch.Tensor) -> None:
        bias = inputs[0].data_ptr() if len(inputs) == 3 else 0
        addresses = (inputs[-2].data_ptr(), inputs[-1].data_ptr(), bias, out.data_ptr())
        try:
            launch = self._bound[addresses]
        except KeyError:
            launch = self._bind(addresses, out.get_device(), self._has_tuned_layout(inputs, out))
        if launch is None:
            self._run_aten(inputs, out)
        else:
            launch(devices.current_stream(out.get_device()))

    def _has_tuned_layout(self, inputs: tuple[torch.Tensor, ...], out: torch.Tensor) -> bool:
        views = self._problem.views()
        for role, tensor in zip(("out", "b", "a", "bias"), (out, *inputs[::-1]), strict=False):
            shape, strides = views[role]
            actual = tensor.expand(shape) if role == "bias" else tensor
            if actual.shape != shape or any(
                size > 1 and found != wanted
                for size, found, wanted in zip(shape, actual.stride(), strides, strict=True)
            ):
                return False
        return True

    def _run_aten(self, inputs: tuple[torch.Tensor, ...], out: torch.Tensor) -> None:
        problem = self._problem
        scalars = {"alpha": problem.alpha, "beta": problem.beta} if problem.bias else {}
        getattr(torch, problem.op)(*inputs, **scalars, out=out)


class FusedGemm(_Tuned):
    """A GEMM with an epilogue: ``gemm(a, *weights, *side_inputs, *other_outputs, out=last)``.

    Like Inductor's own kernels, it takes the strides that were planned for granted.
    """

    def __call__(self, *tensors: torch.Tensor, out: torch.Tensor) -> None:
        addresses = (*[tensor.data_ptr() for tensor in tensors], out.data_ptr())
        try:
            launch = self._bound[addresses]
        except KeyError:
            launch = self._bind(addresses, out.get_device(), has_layout=True)
        if launch is None:
            inputs = len(addresses) - len(self._problem.outputs())
            evaluate.run(self._problem, tensors[:inputs], [*tensors[inputs:], out])
        else:
            launch(devices.current_stream(out.get_device()))
