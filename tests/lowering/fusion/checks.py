"""Checks of a compiled function: how exact it is, and which of our kernels it runs."""

import torch_cutlass_tune as tune


def error(actual, exact):
    return float((actual.double() - exact).norm() / exact.norm())


def assert_as_exact(actual, eager, exact):
    assert actual.dtype == eager.dtype
    assert error(actual, exact) <= 1.5 * error(eager, exact)


def assert_ours_run(machine, compiled, *inputs, kinds):
    """Each kind is a part of a kernel's name."""
    kernels = machine.launched(compiled, *inputs)
    assert all(any(kind in x for x in kernels) for kind in kinds), tune.decisions()
    assert not any(decision.failures for decision in tune.decisions())
