"""The search, on times that were recorded on an H100 for shapes that the model has not seen."""

import statistics
from unittest import mock

import pytest

from torch_cutlass_tune.bench import layers, sweep
from torch_cutlass_tune.core.decision import SWIZZLES
from torch_cutlass_tune.core.settings import Search
from torch_cutlass_tune.kernels.cute import surcharges
from torch_cutlass_tune.search import generator

from .replay import (
    fitted_to_random_layers,
    fitted_to_varied_layers,
    losses,
    recorded,
    searching,
    swept,
    with_rates,
)

SWEEPS = {
    "workloads_cute": (layers.workload_layers(), Search(swizzles=SWIZZLES)),
    "workloads_collective": (layers.workload_layers(), Search(families=("collective",))),
    "random_cute": (layers.random_layers(), Search()),
    "varied_cute": (layers.varied_layers(), Search()),
}


@pytest.mark.parametrize("name", SWEEPS)
def test_a_sweep_holds_every_candidate_of_its_layers(name):
    problems, search = SWEEPS[name]
    gpu, sweeps = recorded(name)
    timed = {problem: set(times) for problem, times in sweeps.items()}
    if name == "varied_cute":  # the only one with stream-K candidates
        timed = {p: {c for c in own if "_streamk_" not in c.kernel} for p, own in timed.items()}
    assert timed == {p: set(generator.rank(p, gpu, swept(search))) for p in problems}


def assert_finds_nearly_the_best(name, **settings):
    for noise in (0, 0.005):
        by_default = losses(name, searching(Search(**settings), noise))
        assert statistics.mean(by_default) <= 0.015
        assert max(by_default) <= 0.05
        assert statistics.mean(losses(name, searching(Search(4, **settings), noise))) <= 0.05


def test_the_shipped_model_on_random_layers():
    assert_finds_nearly_the_best("random_cute")


def test_the_shipped_model_on_fused_8_bit_and_gradient_layers():
    for cap, on_average in ((4, 0.025), (None, 0.005)):
        assert statistics.mean(losses("varied_cute", searching(Search(cap)))) <= on_average


def test_surcharges_that_are_fitted_to_a_few_layers_serve_the_others():
    pytest.importorskip("scipy")
    with mock.patch.object(surcharges, "SURCHARGES", fitted_to_varied_layers(slice(9))):
        assert statistics.mean(losses("varied_cute", searching(Search(4)))[9:]) <= 0.035


def test_the_shipped_model_on_the_collective_family():
    assert_finds_nearly_the_best("workloads_collective", families=("collective",))


def test_a_model_that_was_fitted_to_random_layers_on_the_workloads():
    pytest.importorskip("scipy")
    with with_rates(fitted_to_random_layers(every=4)):
        assert_finds_nearly_the_best("workloads_cute")


def test_a_sweep_is_saved_as_it_was_read(tmp_path):
    sweep.save(tmp_path / "sweep.json.gz", *recorded("random_cute"))
    assert sweep.load(tmp_path / "sweep.json.gz") == recorded("random_cute")
