import functools

import pytest
import torch
from torch._inductor import config as inductor

from tests.helpers import our_kernels_in
from torch_cutlass_tune import store
from torch_cutlass_tune.build.source import BuildError

from .cpp import driver as fake
from .fake_cuda import lower  # noqa: F401
from .stand_in import StandIn


@pytest.fixture
def stand_in(enabled, monkeypatch):
    with inductor.patch(
        max_autotune_gemm_backends="ATEN", cutlass_max_profiling_configs=3, shape_padding=False
    ):
        yield StandIn(monkeypatch)


class Machine:
    """The stand-in or a GPU, on which our kernels have no rival."""

    def __init__(self, stand_in=None):
        self._stand_in = stand_in
        self.device = "cpu" if stand_in else "cuda"

    def new(self, *shape, dtype=torch.bfloat16):
        return torch.randn(shape, dtype=dtype, device=self.device)

    def launched(self, function, *inputs):
        """The names of our kernels that one call launches."""
        call = functools.partial(function, *inputs)
        if self._stand_in:
            return {candidate.kernel for candidate in self._stand_in.launches_of(call)}
        return our_kernels_in(call)


@pytest.fixture(params=["stand_in", pytest.param("gpu", marks=pytest.mark.gpu)])
def machine(request, enabled):
    machine = Machine(request.getfixturevalue("stand_in") if request.param == "stand_in" else None)
    with inductor.patch(
        max_autotune_gemm_backends="CUTLASS", cutlass_max_profiling_configs=1, shape_padding=False
    ):
        yield machine


@pytest.fixture(autouse=True)
def _own_key_locks(tmp_path, monkeypatch):
    """Tests share `locks/`, and a `collective` test holds its GEMM's lock for a whole nvcc build.

    Under xdist, another test of the same GEMM would give up waiting for it.
    """
    lock = store.lock
    monkeypatch.setattr(store, "lock", lambda _, *rest: lock(tmp_path, *rest))


@pytest.fixture(params=["cute", pytest.param("collective", marks=pytest.mark.nvcc)])
def family(request):
    """Each collective kernel takes a minute to build, so all GEMMs get the same tile."""
    only = {"cutlass.cutlass_op_allowlist_regex": "_128x128x(64_1x1_pingpong|32_1x1_tensorop)"}
    changes = {"cutlass_tune_families": [request.param]}
    with inductor.patch(changes | only if request.param == "collective" else changes):
        yield request.param


@pytest.fixture(scope="session")
def _library(tmp_path_factory):
    """One for the process: every package calls the first that was loaded."""
    try:
        return fake.build(directory := tmp_path_factory.mktemp("driver")), directory
    except BuildError as error:
        pytest.skip(str(error))


@pytest.fixture
def driver(_library, stand_in, monkeypatch):
    library, directory = _library
    monkeypatch.setenv("CPLUS_INCLUDE_PATH", str(directory))
    return fake.Driver(library, stand_in, monkeypatch)
