"""A kernel reads its weights before it waits for the last only where the graph makes that safe."""

import json
import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from tests.helpers import memory_caching

from .fusion.graphs import accumulate

OPTIONS = {"max_autotune_gemm": True, "cutlass_tune_fuse_epilogues": False}


def mutated(x, w, v):
    accumulate(v, w)
    return x.sin() @ v


# Each with whether its GEMMs, in turn, are steady.
CASES = {
    "the first kernel": (lambda x, w, v: x @ w @ v, [False, True]),
    "after a pointwise kernel": (lambda x, w, v: x.sin() @ w, [True]),
    "a view of an input": (lambda x, w, v: x.sin() @ w.T[:, :32], [True]),
    "a computed weight": (lambda x, w, v: x.sin() @ (w * v), [False]),
    "a product as the weight": (lambda x, w, v: x.sin() @ (w @ v), [None, False]),
    "a mutated input": (mutated, [False]),
}


@pytest.mark.parametrize("name", CASES)
def test_which_weights_are_steady(stand_in, name):
    function, expected = CASES[name]
    x, w, v = torch.randn(3, 64, 64, dtype=torch.bfloat16)
    _, (code,) = run_and_get_code(torch.compile(function, options=OPTIONS), x[:8], w, v.clone())
    tables = dict(re.findall(r"^(cutlass_tune_\w+) = \w+\.Gemm\('(.*)'\)$", code, re.MULTILINE))
    calls = re.findall(r"^ +(cutlass_tune_\w+)\(", code, re.MULTILINE)
    for call, is_steady in zip(calls, expected, strict=True):
        assert is_steady in (None, json.loads(tables[call])["is_steady"])


@pytest.mark.gpu
@pytest.mark.parametrize("machine", ["gpu"], indirect=True)
@pytest.mark.parametrize("rows", [8, 48])
def test_a_chain_sees_weights_that_were_written_just_before_it(machine, rows):
    def chain(x, *weights):
        for weight in weights * 2:
            x = x @ weight
        return x

    # Permutations multiply exactly, so one early read anywhere shows in the result.
    x, identity = machine.new(rows, 1024), torch.eye(1024, device="cuda").bfloat16()
    first, second = (identity[torch.randperm(1024)] for _ in range(2))
    both = torch.stack([first, first])
    weights = [torch.nn.Parameter(weight, requires_grad=False) for weight in both]
    differs = torch.zeros((), dtype=torch.bool, device="cuda")
    swapped = {"cutlass.cutlass_op_allowlist_regex": "_swapped_"}
    compiled = torch.compile(chain, options=OPTIONS | swapped)
    _, (code,) = run_and_get_code(compiled, x, *weights)
    assert '"is_steady":true' in code
    rounds = [(values, chain(x, values, values)) for values in (second, first)]
    with memory_caching(True), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for values, expected in rounds:
            both.copy_(values)
            differs |= (compiled(x, *weights) != expected).any()
    for _ in range(200):
        graph.replay()
    assert not differs
    assert all("_swapped_" in kernel for kernel in machine.launched(compiled, x, *weights) or [""])
