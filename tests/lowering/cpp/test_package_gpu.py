"""A package on its own: without this project, on several threads and streams, and in a graph."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch._inductor.package

from tests.helpers import memory_caching, our_kernels_in

from .models import FORCED, WIDTH, Decoder, assert_agrees, export, load

pytestmark = pytest.mark.gpu

ALONE = """
import sys, torch
sys.modules["torch_cutlass_tune"] = sys.modules["cuda"] = None
package, x, expected = torch.load(sys.argv[1])
model = torch._C._aoti.AOTIModelPackageLoader(package, "model", False, 1, -1)
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
    (actual,) = model.run([x])
    torch.cuda.synchronize()
assert torch.equal(actual, expected)
print(*{event.name for event in profile.events()})
"""


def test_it_runs_alone_and_from_anywhere(enabled, tmp_path):
    model = Decoder("cuda")
    inputs = [torch.randn(batch, 8, WIDTH, device="cuda").bfloat16() for batch in (2, 3, 20, 33)]
    options = FORCED | {"max_autotune_gemm_backends": "CUTLASS", "cutlass_max_profiling_configs": 1}
    path = export(model, inputs[:1], tmp_path, options, dynamic=(0,))
    package = load(path)
    expected = list(map(package, inputs))
    for x, y in zip(inputs, expected, strict=True):
        assert_agrees(y, model, x)

    torch.save((path, inputs[0], expected[0]), saved := tmp_path / "run.pt")
    command = [sys.executable, "-c", ALONE, saved]
    profiled = subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True)
    kernels = our_kernels_in(lambda: package(inputs[0]))
    assert len(kernels) == 4
    assert kernels <= {*profiled.stdout.split()}

    shared = torch._inductor.package.load_package(path, num_runners=2)

    def is_always_right(place):
        own = shared if place % 2 else load(path)
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(torch.equal(own(inputs[place]), expected[place]) for _ in range(100))

    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(is_always_right, range(4)))

    x = torch.zeros_like(inputs[2])
    with memory_caching(True), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = package(x)
    x.copy_(inputs[2])
    graph.replay()
    assert torch.equal(y, expected[2])
