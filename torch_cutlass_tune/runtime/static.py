"""What Inductor's generated code imports. It stands alone, since a cached graph is not lowered."""

from __future__ import annotations

import functools
import json
from concurrent.futures import Future
from dataclasses import asdict

import torch

from ..build.cache import built_elsewhere
from ..build.pool import build, wait_for
from ..build.source import Binary, BuildError
from ..config.snapshot import current_settings
from ..core.calls import Call
from ..core.decision import Candidate, Decision
from ..core.problem import Problem
from ..kernels import FAMILIES, source_of
from ..kernels.family import Launch, Launcher, LaunchError
from ..system import devices, journal
from . import artifacts, evaluate, library

_MAX_BOUND = 1024  # sets of addresses per GEMM; a model's layers and the allocator need few
_MAX_LAUNCHERS = 256  # sizes per kernel

Addresses = tuple[int, ...]
"""As ``Launcher.bind`` takes them."""


def spec_of(problem: Problem, candidate: Candidate, built_by: str = "") -> str:
    fields = {"problem": asdict(problem), "candidate": asdict(candidate), "built_by": built_by}
    return json.dumps(fields)


def restore(decision: str) -> None:
    """List a graph's decision in ``decisions()``, also when the graph came from a cache."""
    journal.restore(Decision.from_dict(json.loads(decision)))


def runner_of(problem: Problem) -> type[PlainGemm] | type[FusedGemm]:
    return FusedGemm if problem.epilogue else PlainGemm


class Binaries:
    """A candidate's binary, and what has been loaded of it."""

    def __init__(self, candidate: Candidate, problem: Problem, built_by: str = "") -> None:
        self._candidate = candidate
        source, settings = source_of(candidate, problem), current_settings()
        artifacts.note_kernel(source, built_by)
        self._binary: Future[Binary] = Future()
        if built_by and (imported := built_elsewhere(settings.cache_dir, source, built_by)):
            self._binary.set_result(imported[1])
        else:  # rebuilt if the cache has lost it, in parallel with the graph's other kernels
            self._binary = build(source, settings)
        self._load = functools.lru_cache(_MAX_LAUNCHERS)(self._load_for)

    def launcher(self, problem: Problem, device: torch.device) -> Launcher | None:
        """For the SMs that GEMMs may use now. ``None``, with a warning, if it cannot be had."""
        gpu = devices.gpu_of(device)
        return None if isinstance(gpu, str) else self._load(problem, device.index, gpu.sms)

    def bind(self, problem: Problem, device: torch.device, addresses: Addresses) -> Launch | None:
        launcher = self.launcher(problem, device)
        try:
            return launcher.bind(*addresses) if launcher else None
        except LaunchError as error:
            self._give_up(error)
            return None

    def _load_for(self, problem: Problem, device: int, sms: int) -> Launcher | None:
        family = FAMILIES[self._candidate.family]
        try:
            return family.load(self._candidate, problem, wait_for(self._binary), device, sms)
        except (BuildError, LaunchError) as error:
            self._give_up(error)
            return None

    def _give_up(self, error: Exception) -> None:
        journal.warn_once(f"a GEMM runs on ATen in place of {self._candidate}, because {error}")


class _Tuned:
    """A tuned kernel, with ATen in reserve for operands that it cannot take."""

    def __init__(self, spec: str) -> None:
        fields = json.loads(spec)
        self._problem = Problem.from_dict(fields["problem"])
        candidate = Candidate(**fields["candidate"])
        self._binaries = Binaries(candidate, self._problem, fields.get("built_by", ""))
        # Making tensor maps costs several launches' worth of host time, so they are kept.
        self._bound: dict[tuple[Addresses, int | None], Launch | None] = {}

    def _bind(self, addresses: Addresses, device: torch.device, has_layout: bool) -> Launch | None:
        library.initialise(device)
        launch = self._binaries.bind(self._problem, device, addresses) if has_layout else None
        if launch is None and (not has_layout or self._binaries.launcher(self._problem, device)):
            fault = "its operands do not lie in memory as they did at compile time"
            journal.warn_once(f"{self._problem} runs on ATen, because {fault}")
        if len(self._bound) >= _MAX_BOUND:
            self._bound.clear()
        self._bound[addresses, devices.reserved_sms()] = launch
        return launch


class PlainGemm(_Tuned):
    """One tuned GEMM, called as torch's op is: ``gemm([bias,] a, b, out=out)``."""

    def __call__(self, *inputs: torch.Tensor, out: torch.Tensor) -> None:
        bias = inputs[0].data_ptr() if len(inputs) == 3 else 0
        addresses = (inputs[-2].data_ptr(), inputs[-1].data_ptr(), bias, out.data_ptr())
        try:
            launch = self._bound[addresses, devices.reserved_sms()]
        except KeyError:
            launch = self._bind(addresses, out.device, self._has_tuned_layout(inputs, out))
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
        call = Call(problem.op, problem.dtype, problem.alpha, problem.beta)
        library.op_for(call, ("bias", "a", "b")[-len(inputs) :], problem.dtype)(*inputs, out=out)


class FusedGemm(_Tuned):
    """A GEMM with an epilogue: ``gemm(a, *weights, *side_inputs, *other_outputs, out=last)``.

    Like Inductor's own kernels, it takes the strides that were planned for granted.
    """

    def __call__(self, *tensors: torch.Tensor, out: torch.Tensor) -> None:
        addresses = (*[tensor.data_ptr() for tensor in tensors], out.data_ptr())
        try:
            launch = self._bound[addresses, devices.reserved_sms()]
        except KeyError:
            launch = self._bind(addresses, out.device, has_layout=True)
        if launch is None:
            inputs = len(addresses) - len(self._problem.outputs())
            evaluate.run(self._problem, tensors[:inputs], [*tensors[inputs:], out])
        else:
            launch(devices.current_stream(out.get_device()))
