"""Which families race, and what happens without their compilers, with the CPU stand-in."""

from concurrent.futures import Future

import pytest
import torch
from torch._inductor import config as inductor

import torch_cutlass_tune as tune
from torch_cutlass_tune.build import pool
from torch_cutlass_tune.build.source import RejectedError
from torch_cutlass_tune.core.problem import REFERENCE_GPUS
from torch_cutlass_tune.system import devices

from .test_caches import compile_again
from .test_compile import new, run, run_mm

NO_NVCC = "nvcc was not found: install a CUDA toolkit"


def timed_families():
    return {m.family for decision in tune.decisions() for m in decision.measured}


def warnings(caplog):
    return [r.getMessage() for r in caplog.records if r.name == "torch_cutlass_tune"]


def run_two_gemms(stand_in):
    return run(
        stand_in,
        lambda a, b, c: torch.cat([a @ b, -a @ c], 1),
        *map(new, (40, 64, 64), (64, 72, 8)),
    )


@pytest.fixture
def on_ampere(stand_in, monkeypatch):
    monkeypatch.setattr(devices, "gpu_of", lambda device: REFERENCE_GPUS["sm_80"])


def test_default_settings_on_hopper_never_even_look_for_nvcc(stand_in, monkeypatch):
    monkeypatch.setattr(pool, "find_nvcc", lambda arch: pytest.fail("looked for nvcc"))
    assert run(stand_in, torch.mm, new(40, 63), new(63, 72)) == []
    assert [candidate.family for candidate in run_mm(stand_in)] == ["cute"]
    assert "add 'collective' to cutlass_tune_families" in tune.decisions()[0].reason


def test_the_collective_family_takes_what_tma_cannot(stand_in):
    options = {"max_autotune": True, "cutlass_tune_families": ["cute", "collective"]}
    (launched,) = run(stand_in, torch.mm, new(40, 63), new(63, 71), options=options)
    assert "_tensorop_" in launched.kernel


def test_other_families_are_another_graph_and_another_decision(stand_in):
    assert compile_again(stand_in) == (False, 3, True)
    assert compile_again(stand_in, cutlass_tune_families=["collective"]) == (False, 3, True)
    assert compile_again(stand_in, cutlass_tune_families=["collective"]) == (True, 0, True)
    assert [d.candidate.family for d in tune.decisions()] == ["cute", "collective"]


def test_without_nvcc_cute_carries_on(stand_in, monkeypatch, caplog):
    monkeypatch.setattr(pool, "find_nvcc", lambda arch: NO_NVCC)
    with inductor.patch(cutlass_tune_families=["cute", "collective"]):
        assert len(run_two_gemms(stand_in)) == 2
    assert timed_families() == {"cute"}
    assert warnings(caplog) == [f"no collective kernels can be built, because {NO_NVCC}"]


@pytest.mark.usefixtures("on_ampere")
def test_without_a_usable_family_one_warning_gives_the_remedy(stand_in, monkeypatch, caplog):
    monkeypatch.setattr(pool, "find_nvcc", lambda arch: NO_NVCC)
    assert run_two_gemms(stand_in) == []
    assert [decision.reason for decision in tune.decisions()] == [NO_NVCC] * 2
    assert warnings(caplog) == [f"GEMMs take the stock path, because {NO_NVCC}"]


@pytest.mark.usefixtures("on_ampere")
def test_a_family_that_does_not_fit_the_gpu_is_one_warning(stand_in, caplog):
    with inductor.patch(cutlass_tune_families=["cute"]):
        assert run_two_gemms(stand_in) == []
    (warning,) = warnings(caplog)
    assert "add 'collective' to cutlass_tune_families" in warning


@pytest.mark.usefixtures("on_ampere")
def test_a_graph_made_without_nvcc_is_cached_until_it_is_installed(stand_in, monkeypatch):
    with monkeypatch.context() as before:
        before.setattr(pool, "find_nvcc", lambda arch: NO_NVCC)
        assert compile_again(stand_in) == (False, 0, False)
        assert compile_again(stand_in) == (True, 0, False)
    assert compile_again(stand_in) == (False, 3, True)
    assert timed_families() == {"collective"}


@pytest.mark.usefixtures("on_ampere")
def test_a_rejected_kernel_is_dropped_and_the_decision_is_still_kept(stand_in, monkeypatch):
    stock, rejected = pool.build, Future()
    rejected.set_exception(RejectedError("it spills"))
    known = []

    def build(source, *rest):
        known[:] = known or [source]
        return rejected if source in known else stock(source, *rest)

    monkeypatch.setattr(pool, "build", build)
    monkeypatch.setattr(pool, "obstacle", lambda s, _: rejected.exception() if s in known else None)
    assert compile_again(stand_in) == (False, 3, True)
    assert [(f.kind, f.detail) for f in tune.decisions()[0].failures] == [("rejected", "it spills")]
    assert compile_again(stand_in) == (True, 0, True)
    assert compile_again(stand_in, fx_graph_cache=False) == (False, 0, True)


@pytest.mark.usefixtures("on_ampere")
def test_if_every_kernel_was_rejected_a_warning_says_why(stand_in, monkeypatch, caplog):
    monkeypatch.setattr(pool, "obstacle", lambda *_: RejectedError("it spills"))
    assert run_two_gemms(stand_in) == []
    (warning,) = warnings(caplog)
    assert "every kernel was rejected; first, it spills" in warning
