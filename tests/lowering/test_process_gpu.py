"""Tuning and its results beside other threads, another allocator, and the user's own graphs."""

import json

import pytest

from tests.helpers import run_python

pytestmark = pytest.mark.gpu

SETTINGS = {
    "TORCHINDUCTOR_CUTLASS_MAX_PROFILING_CONFIGS": "2",
    "TORCHINDUCTOR_MAX_AUTOTUNE_GEMM_BACKENDS": "ATEN,CUTLASS",
    "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
}
PRELUDE = """
    import json, threading, torch, torch.nn.functional as F, torch_cutlass_tune as tune
    from tests.helpers import assert_matches, our_kernels_in
    tune.enable()
    MODE = "max-autotune-no-cudagraphs"
    def new(*shape):
        return torch.randn(shape, device="cuda").bfloat16()
"""
LAYER = """
    x, w, b = new(2048, 256), new(1024, 256) / 16, new(1024)
    def layer(x, w, b):
        return F.linear(x, w, b).relu()
    compiled = torch.compile(layer, mode=MODE)
    def check():
        assert_matches(compiled(x, w, b), layer(x.double(), w.double(), b.double()))
        (decision,) = tune.decisions()
        assert {f.backend for f in decision.alternatives} == {"aten", "cutlass"}, decision
        assert not decision.failures, decision
        return decision
    def assert_the_winner_runs(decision):
        ours = {decision.candidate.kernel} if decision.candidate else set()
        assert our_kernels_in(lambda: compiled(x, w, b)) == ours
        print(decision.source)
"""


def run(script, **environment):
    return run_python(PRELUDE + script, **SETTINGS | environment).splitlines()[-1]


@pytest.mark.parametrize("work", ["torch.rand_like(x)", "torch.cuda.synchronize()", "x @ w.T"])
def test_a_thread_may_use_the_gpu_while_a_gemm_is_tuned(work):
    script = f"""
    errors, done = [], threading.Event()
    def loop():
        try:
            while not done.wait(0.0002):
                {work}
        except Exception as error:
            errors.append(error)
    thread = threading.Thread(target=loop, daemon=True)
    thread.start()
    decision = check()
    done.set()
    thread.join()
    assert not errors, errors
    assert_the_winner_runs(decision)
    """
    assert run(LAYER + script) == "tuned"


def test_no_graph_is_captured_in_the_users_process():
    script = """
    begin, torch.cuda.CUDAGraph.capture_begin = torch.cuda.CUDAGraph.capture_begin, None
    decision = check()
    torch.cuda.CUDAGraph.capture_begin = begin
    assert_the_winner_runs(decision)
    """
    assert run(LAYER + script) == "tuned"


def test_the_asynchronous_allocator():
    script = """
    assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    from tests.helpers import our_kernels_profiled as our_kernels_in
    assert_the_winner_runs(check())
    """
    assert run(LAYER + script, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync") == "tuned"


def test_times_taken_with_blocking_launches_are_used_but_not_stored(cache_dir):
    assert run(LAYER + "    assert_the_winner_runs(check())", CUDA_LAUNCH_BLOCKING="1") == "tuned"
    assert not list(cache_dir.glob("decisions/*/*.json"))


OPS = {
    "linear": ("F.linear(x, w)", "x"),
    "bias": ("F.linear(x, w, w[0])", "x"),
    "int8": ("torch._int_mm(x, w.T)", "x.to(torch.int8)"),
    "fp8": (
        "torch._scaled_mm(x, w.T, one, one, out_dtype=torch.bfloat16)",
        "x.to(torch.float8_e4m3fn)",
    ),
}


@pytest.mark.parametrize("op", OPS)
def test_the_library_may_first_be_needed_inside_a_capture(op, cache_dir):
    call, cast = OPS[op]
    script = f"""
    few, many, w = ({cast} for x in (new(32, 4096), new(2000, 4096), new(4096, 4096)))
    one = torch.ones((), device="cuda")
    def layer(x, w):
        return {call}
    torch._dynamo.mark_dynamic(few, 0)
    compiled = torch.compile(layer, mode=MODE)
    compiled(few, w)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = compiled(many, w)
    graph.replay()
    torch.testing.assert_close(result, layer(many, w), rtol=0.02, atol=1)
    print(json.dumps([bool(our_kernels_in(lambda: compiled(x, w))) for x in (few, many)]))
    """
    buckets = {"TORCHINDUCTOR_CUTLASS_TUNE_DYNAMIC_BUCKETS": "32,2048"}
    run(script, **buckets)
    for path in cache_dir.glob("decisions/*/*.json"):  # whoever was fastest today
        fields = json.loads(path.read_text())
        decision = fields["decision"]
        backend = "cutlass" if decision["problem"]["m"] == 32 else "aten"
        decision["choice"] = next(
            f["name"] for f in decision["finalists"] if f["backend"] == backend
        )
        decision["finalists"] = [f | {"host_us": 0} for f in decision["finalists"]]
        path.write_text(json.dumps(fields))
    assert json.loads(run(script, **buckets)) == [True, False]
