import pytest
import torch

from tests.helpers import H100, assert_matches, problem_of
from tests.lowering.stand_in import StandIn
from torch_cutlass_tune.core.settings import Search
from torch_cutlass_tune.kernels.cute import CuteFamily
from torch_cutlass_tune.kernels.family import LaunchError
from torch_cutlass_tune.runtime.gemm import Gemm
from torch_cutlass_tune.runtime.table import Table
from torch_cutlass_tune.search import generator


@pytest.fixture
def launches(monkeypatch):
    """Calls one GEMM with the given A, checks the result, and counts our launches."""
    stand_in = StandIn(monkeypatch)
    bias, a, b = (torch.randn(shape).bfloat16() for shape in ((64,), (64, 64), (64, 64)))
    problem = problem_of(a, b, bias, alpha=0.5, beta=2.0)
    gemm = Gemm(Table.static(problem, generator.rank(problem, H100, Search())[0]).text)

    def launches(a):
        out = torch.empty(64, 64, dtype=a.dtype)
        launched = stand_in.launches_of(lambda: gemm(a, b, bias, out=out))
        assert_matches(out, 0.5 * a.double() @ b.double() + 2 * bias.double(), roundings=2)
        return len(launched)

    launches.gemm = gemm
    return launches


def test_operands_that_are_not_as_tuned_run_on_aten(launches, caplog):
    buffer = torch.randn(3, 64 * 64 + 8).bfloat16()
    assert launches(buffer[0, :-8].view(64, 64)) == 1
    assert launches(buffer[1, 1:-7].view(64, 64)) == 0
    assert launches(buffer[2, :-8].view(64, 64).T) == 0
    assert caplog.text.count("runs on ATen") == 1


def test_a_kernel_that_cannot_be_loaded_runs_on_aten(launches, monkeypatch, caplog):
    def refuse(*_):
        raise LaunchError("the driver is too old")

    monkeypatch.setattr(CuteFamily, "load", refuse)
    assert launches(torch.randn(64, 64).bfloat16()) == 0
    assert "the driver is too old" in caplog.text


def test_the_cache_of_addresses_is_bounded(launches, monkeypatch):
    monkeypatch.setattr("torch_cutlass_tune.runtime.gemm._MAX_BOUND", 4)
    assert [launches(a) for a in torch.randn(10, 64, 64).bfloat16()] == [1] * 10
    assert len(launches.gemm._bound) <= 4
