"""A CPU stand-in for the GPU, so that all of the lowering runs for real without one.

Ranking, the output check, the verdict, both caches and the generated code are the product's.
Only compiling, launching, the clock and the worker's process are replaced.
"""

import contextlib
import ctypes
import math
from concurrent.futures import Future
from pathlib import Path

import torch

from tests.helpers import H100
from torch_cutlass_tune.build import pool
from torch_cutlass_tune.build.nvcc_toolchain import Nvcc
from torch_cutlass_tune.build.toolchain import Toolchain
from torch_cutlass_tune.kernels import FAMILIES
from torch_cutlass_tune.kernels.formula import Trace
from torch_cutlass_tune.profiler import bench, stage, worker, workload
from torch_cutlass_tune.profiler.operands import View
from torch_cutlass_tune.runtime import binaries, evaluate
from torch_cutlass_tune.system import devices


class StandIn:
    def __init__(self, monkeypatch):
        self.launched = []
        self.ours_us, self.rival_us = 5.0, 10.0
        self.bound_us = 1.0  # so that a fusion meets its real alternatives
        self.host_us, self.launch_gap_us = 1.0, 0.0
        self.time_of = lambda candidate: self.ours_us
        self.corrupt = lambda candidate, out: None
        built = Future()
        built.set_result(None)
        # Inductor vouches for the alignment of GPU inputs only.
        monkeypatch.setattr("torch._inductor.graph.should_assume_input_aligned", lambda _: True)
        monkeypatch.setattr(devices, "gpu_of", lambda device: H100)
        monkeypatch.setattr(devices, "current_stream", lambda index: 0)
        monkeypatch.setattr(pool, "find_toolchain", lambda: Toolchain((13, 0), (), "stand-in"))
        monkeypatch.setattr(
            pool, "find_nvcc", lambda arch: Nvcc(Path(), (13, 0), "", None, "stand-in")
        )
        monkeypatch.setattr(devices, "identity", lambda device: f"stand-in-{id(self)}")
        monkeypatch.setattr(devices, "own", lambda local_rank: torch.device("cpu"))
        monkeypatch.setattr(devices, "claim", lambda card: torch.device("cpu"))
        self.worker = InProcessWorker()
        monkeypatch.setattr(worker, "shared", self.worker)
        monkeypatch.setattr(pool, "build", lambda *_: built)
        monkeypatch.setattr(binaries, "build", lambda source, settings: built)
        for family in FAMILIES.values():
            monkeypatch.setattr(type(family), "load", lambda _, c, p, *rest: self.load(c, p))
        for module, timer in ((stage, "GraphTimer"), (bench, "QueueTimer")):
            monkeypatch.setattr(module, timer, lambda sets, *rest: Timer(self, sets))
        monkeypatch.setattr(workload, "sets_to_rotate", lambda *_: 2)

    def load(self, candidate, problem):
        if candidate.family == "cute":  # so that a plan that cannot be made fails here too
            formulas = iter(Trace(problem.sizes).sizes)  # as for a C++ wrapper
            traced = problem.resized(lambda _: next(formulas))
            assert FAMILIES["cute"].can_run(candidate, traced, H100)
            for form in (problem, traced):
                FAMILIES["cute"].plan(candidate, form, H100.sms, H100.sms)
        return Launcher(self, candidate, problem)

    def launches_of(self, call):
        self.launched.clear()
        call()
        return list(self.launched)


class InProcessWorker:
    """``before`` sees each call, and may raise the ``WorkerError`` of a process that died."""

    in_use = staticmethod(contextlib.nullcontext)

    def __init__(self):
        self.before = lambda function, *arguments: None
        self.is_running = False
        self.starts = 0

    def warm_up(self):
        pass

    def call(self, function, *arguments, timeout_s):
        self.starts += not self.is_running
        self.is_running = True
        try:
            self.before(function, *arguments)
        except worker.WorkerError:
            self.stop()
            raise
        return function(*arguments)

    def stop(self):
        self.is_running = False
        stage.clear()

    shut_down = stop


def tensor_at(address, view):
    dtype = getattr(torch, view.dtype)
    memory = (ctypes.c_uint8 * (view.end * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(view.shape, view.strides)


class Launcher:
    """Sees what a kernel sees: addresses, and the problem's strides."""

    def __init__(self, stand_in, candidate, problem):
        self.stand_in, self.candidate, self.problem = stand_in, candidate, problem

    def bind(self, *addresses):
        problem = self.problem
        views = [View("", x.shape, x.strides, x.offset, x.dtype) for x in problem.inputs()]
        inputs = len(views)
        views += [View("", (math.prod(shape),), (1,), 0, t) for shape, t in problem.outputs()]

        def launch(stream):
            tensors = [tensor_at(*pair) for pair in zip(addresses, views, strict=True)]
            evaluate.run(problem, tensors[:inputs], tensors[inputs:])
            self.stand_in.corrupt(self.candidate, tensors[-1].view(problem.outputs()[-1][0]))
            self.stand_in.launched.append(self.candidate)

        is_aligned = (addresses[0] | addresses[1] | addresses[-1]) % 16 == 0
        return launch if is_aligned or "tensorop" in self.candidate.kernel else None


class Timer:
    includes_host = False

    def __init__(self, stand_in, sets):
        self.stand_in, self.sets = stand_in, sets

    def prepare(self, bind, *, spaced):
        call = bind(self.sets[0])
        ours = self.stand_in.launches_of(call)
        if "bound_of" in getattr(bind, "__qualname__", ""):
            return call, self.stand_in.bound_us
        return call, self.stand_in.time_of(ours[0]) if ours else self.stand_in.rival_us

    def launch_gap_us(self):
        return self.stand_in.launch_gap_us

    def host(self, binds, rounds):
        ours = {key: self.stand_in.launches_of(bind(self.sets[0])) for key, bind in binds.items()}
        return {key: self.stand_in.host_us if ours[key] else 1.0 for key in binds}

    def replay(self, sample):
        sample[0]()

    def compare(self, samples, rounds):
        return {key: time for key, (_, time) in samples.items()}

    def race(self, samples, rounds):
        return {key: [time] * rounds for key, (_, time) in samples.items()}
