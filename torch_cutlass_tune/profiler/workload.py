"""One problem on one device: where its operands lie, who else can run it, and how it is timed."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..build.source import Binary
from ..core.decision import Candidate
from ..core.problem import ELEMENT_BYTES, Gpu, Problem
from ..kernels import FAMILIES
from ..kernels.family import Launcher, LaunchError
from ..search.plan import SearchPlan
from ..search.runoff import Rival
from ..system import devices
from .operands import OperandSet, View, make_sets, sets_to_rotate
from .timer import guess_us, launches_per_sample

SCREEN_ROUNDS = 3
_OF_NOMINAL_BANDWIDTH = 0.93  # what a plain read reaches on an H100

Bind = Callable[[OperandSet], Callable[[], object]]


@dataclass(frozen=True)
class Sampling:
    """How long a sample is in the search and in the runoff."""

    screen_us: float = 1000
    final_us: float = 3000
    most_launches: int = sys.maxsize

    @classmethod
    def of(cls, plan: SearchPlan) -> Sampling:
        if plan.is_survey:
            return cls(300, 400, most_launches=8)
        return cls() if plan.budget is None else cls(final_us=1500)


@dataclass(frozen=True)
class RivalRunner:
    """How to run one of stock Inductor's choices."""

    views: tuple[View, ...]
    bind: Bind
    ordinary_launches: Callable[[], int] = lambda: 1
    """How many kernels of one call are not dependent launches. Known once it can be bound."""


@dataclass(frozen=True)
class Workload:
    problem: Problem
    gpu: Gpu
    device: torch.device
    operands: Sequence[View]
    """One for each of ``problem.inputs()``."""
    rivals: Mapping[Rival, RivalRunner] = field(default_factory=dict)
    sequel: RivalRunner | None = None
    """Runs after each of our candidates: what the rivals do, beyond the problem itself."""
    bound: Rival | None = None
    """One of ``rivals`` that none of the others can beat, and that runs no ``sequel``."""
    sampling: Sampling = field(default_factory=Sampling)

    @property
    def precedes_ours(self) -> bool:
        """Whether it finishes a norm's factor, so that the next kernel is one of our GEMMs."""
        return self.problem.has_statistics and not self.sequel and "rsqrt" in self.problem.fused_ops

    @property
    def rotation(self) -> int:
        """How many sets of operands a sample should go through."""
        return sets_to_rotate(self._work[1], self.gpu.l2_bytes)

    @property
    def guess_us(self) -> float:
        return guess_us(*self._work)

    @property
    def least_us(self) -> float:
        """What the card's memory allows, or 0. The limit of its arithmetic varies with power."""
        bandwidth = self.gpu.bytes_per_us
        return self._work[1] / (_OF_NOMINAL_BANDWIDTH * bandwidth) if bandwidth else 0.0

    def launches(self, sample_us: float, sets: int) -> int:
        return min(launches_per_sample(sample_us, *self._work, sets), self.sampling.most_launches)

    def make_sets(self, count: int) -> list[OperandSet]:
        runners = [*self.rivals.values(), *filter(None, [self.sequel])]
        theirs = (view for runner in runners for view in runner.views)
        return make_sets(self.problem, (*self.operands, *theirs), self.device, count)

    def load(self, candidate: Candidate, binary: Binary) -> Bind:
        launcher = FAMILIES[candidate.family].load(
            candidate, self.problem, binary, self.device.index, self.gpu.sms
        )
        return functools.partial(self._bind, launcher)

    @contextlib.contextmanager
    def real_tensors(self) -> Iterator[None]:
        """Step outside whatever tracing, autograd and autocast the compile runs under."""
        with (
            _disable_current_modes(),
            torch.no_grad(),
            torch.autocast(self.device.type, enabled=False),
        ):
            yield

    @property
    def _work(self) -> tuple[int, int]:
        """As many 16-bit operations as take the same time, and bytes moved."""
        problem = self.problem
        tensors = [(math.prod(shape), dtype) for shape, dtype in problem.outputs()]
        tensors += [(v.distinct_elements, v.dtype or problem.dtype) for v in {*self.operands}]
        moved = sum(count * getattr(torch, dtype).itemsize for count, dtype in tensors)
        size = ELEMENT_BYTES[problem.dtype]
        if problem.routing in ("rows", "picked"):
            idle = problem.weight_count - problem.weights_read
            weights = {*self.operands[1 : 1 + problem.products]}
            moved -= size * idle * sum(x.distinct_elements for x in weights) // problem.weight_count
        return problem.multiplications * size, moved

    def _bind(self, launcher: Launcher, operands: OperandSet) -> Callable[[], object]:
        outputs = (tensor.data_ptr() for tensor in operands.outputs)
        launch = launcher.bind(*map(operands.address, self.operands), *outputs)
        if launch is None:
            raise LaunchError("the operands are not aligned")
        call = functools.partial(launch, devices.current_stream(operands.out.get_device()))
        if self.sequel is None:
            return call
        sequel = self.sequel.bind(operands)
        return lambda: (call(), sequel())
