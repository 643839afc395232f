"""Fusion under symbolic sizes, through torch.compile."""

import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo import decorators
from torch._inductor import config as inductor
from torch._inductor.compile_fx import compile_fx

import torch_cutlass_tune as tune
from tests.helpers import our_kernels_profiled
from torch_cutlass_tune import store
from torch_cutlass_tune.config.snapshot import current_settings
from torch_cutlass_tune.core.settings import Settings
from torch_cutlass_tune.lowering.fusion.alternatives import Alternative
from torch_cutlass_tune.profiler import stage

from . import models
from .cases import MODE, fused
from .chains import assert_agrees
from .graphs import with_gradients
from .test_compile import is_fused

K, N = 64, 96


@pytest.fixture(autouse=True)
def _few_buckets():
    with inductor.patch(cutlass_tune_dynamic_buckets=[16, 256]):
        yield


def serving():
    return torch.compiler.set_stance("fail_on_recompile")


def runs_fused(machine, function, *inputs):
    return any("_fused_" in x or "_gated_" in x for x in machine.launched(function, *inputs))


def stacked(x, w, b, y):
    value, gate = F.linear(x, torch.cat([w, -w])).chunk(2, dim=-1)
    return value * F.silu(gate)


def fp8(x, w, b, y):
    rows = x.flatten(0, 1)
    scales = rows.float().abs().amax(1, keepdim=True) / 16, torch.ones(1, N, device=x.device)
    if x.device.type == "cpu":  # where torch takes only a scale for the whole tensor
        scales = [scale.amax() for scale in scales]
    a, b = (t.to(torch.float8_e4m3fn) for t in (rows / scales[0], w))
    return torch._scaled_mm(a, b.T, *scales, out_dtype=x.dtype).view(*x.shape[:2], N).relu() + y


FUNCTIONS = {
    "gelu": lambda x, w, b, y: F.gelu(F.linear(x, w, b)),
    "residual": lambda x, w, b, y: y + F.linear(x, w, b),
    "norm": lambda x, w, b, y: F.layer_norm(F.linear(x, w, b).relu(), (N,)),
    "gated": lambda x, w, b, y: F.silu(F.linear(x, w)) * F.linear(x, -w),
    "stacked": stacked,
    "each position": lambda x, w, b, y: F.linear(x, w).relu() + y[0],
    "each sample": lambda x, w, b, y: F.linear(x, w) * y[:, :1],
    "each row": lambda x, w, b, y: F.linear(x, w).tanh() * y[..., :1],
    "two outputs": lambda x, w, b, y: ((h := F.linear(x, w, b)), h.sigmoid() * y),
    "batched": lambda x, w, b, y: (x @ (w.T * y[:, :1])).relu(),
}


def inputs_for(machine, batch, length):
    new = machine.new
    inputs = new(batch, length, K), new(N, K) / 8, new(N), new(batch, length, N)
    for tensor in (inputs[0], inputs[3]):
        torch._dynamo.mark_dynamic(tensor, [0, 1])
    return inputs


@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_graph_is_fused_at_every_batch_and_length(machine, name):
    function = FUNCTIONS[name]
    compiled = torch.compile(function, mode=MODE)
    compiled(*inputs_for(machine, 3, 21))
    before = tune.stats()

    @settings(max_examples=12)
    @given(st.integers(2, 5), st.integers(2, 700))
    def agrees(batch, length):
        inputs = inputs_for(machine, batch, length)
        assert_agrees(compiled(*inputs), function, inputs)
        assert runs_fused(machine, compiled, *inputs)

    with serving():
        agrees()
    assert tune.stats() == before


def test_an_fp8_product_is_fused(machine):
    compiled = torch.compile(fp8, mode=MODE)
    for size in ((3, 21), (2, 2), (5, 333)):
        inputs = inputs_for(machine, *size)
        with inductor.patch(emulate_precision_casts=True):
            actual = compiled(*inputs)
        assert (actual - fp8(*inputs)).float().norm() < 0.05 * actual.float().norm()
        assert machine.launched(compiled, *inputs)
    assert {decision.fused for decision in tune.decisions()} == {("mul", "relu", "add")}


def test_where_no_kernel_can_run_the_unfused_code_does(machine):
    def function(x, w, y, start):
        return F.linear(x[:, start : start + K], w).relu() * y[:, start : start + len(w)]

    compiled = torch.compile(function, mode=MODE, dynamic=True)
    for turn, (m, n, start) in enumerate([(40, N, 8), (40, N, 3), (300, 99, 8), (7, 104, 16)]):
        inputs = machine.new(m, 200), machine.new(n, K), machine.new(m, 208)
        with serving() if turn else torch.compiler.set_stance("default"):
            assert_agrees(compiled(*inputs, start), lambda *x, at=start: function(*x, at), inputs)
            assert runs_fused(machine, compiled, *inputs, start) == (n % 8 == start % 8 == 0)


def test_a_size_that_depends_on_data(machine):
    def function(x, w, mask):
        rows = x[mask]
        return F.gelu(F.linear(rows, w)) + rows

    x, w = machine.new(500, K), machine.new(K, K) / 8
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(function, mode=MODE, fullgraph=True)
        for count in (0, 40, 1, 499):
            inputs = x, w, torch.arange(500, device=machine.device) < count
            assert_agrees(compiled(*inputs), function, inputs)
            call = functools.partial(compiled, *inputs)  # it cannot be captured
            on_gpu = machine.device == "cuda"
            kernels = our_kernels_profiled(call) if on_gpu else machine.launched(call)
            assert ["_fused_" in kernel for kernel in kernels] == [True] * (count > 0)


def test_two_sizes_without_an_example(machine):
    function, inputs = FUNCTIONS["gelu"], inputs_for(machine, 3, 21)
    decorators.mark_unbacked(x := inputs[0].clone(), [0, 1])
    compiled = torch.compile(function, mode=MODE)
    assert_agrees(compiled(x, *inputs[1:]), function, inputs)
    assert runs_fused(machine, compiled, x, *inputs[1:])


def test_sizes_that_are_equal_only_in_the_example_are_not_confused(machine):
    def function(x, w, y):
        return F.linear(x, w).relu() + y

    compiled = torch.compile(function, mode=MODE)
    for batch, length in ((N, N), (2, 7)):
        inputs = machine.new(batch, length, K), machine.new(N, K), machine.new(length, 1)
        torch._dynamo.mark_dynamic(inputs[0], [0, 1])
        torch._dynamo.mark_dynamic(inputs[2], 0)
        assert_agrees(compiled(*inputs), function, inputs)
        assert runs_fused(machine, compiled, *inputs)


def test_regions_that_differ_only_in_the_symbols_of_an_offset(machine):
    def ends(x, w):
        return F.linear(x[0], w).tanh(), F.linear(x[-1], w).tanh()

    compiled = torch.compile(ends, mode=MODE, dynamic=True)
    for n in (N, 99):
        assert_agrees(
            compiled(*(inputs := (machine.new(3, 21, K), machine.new(n, K)))), ends, inputs
        )
        assert runs_fused(machine, compiled, *inputs) == (n == N)


def test_a_size_that_is_checked_against_one_that_the_fusion_lacks(machine):
    def function(x, w, count):
        torch._check((n := count.item()) >= 0)
        torch._check(n <= len(x))
        return F.linear(x[:n], w).tanh()

    inputs = machine.new(2000, K), machine.new(N, K), torch.tensor(30)
    torch._dynamo.mark_dynamic(inputs[0], 0)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        compiled = torch.compile(function, mode=MODE, fullgraph=True)
        assert_agrees(compiled(*inputs), function, inputs)
        assert runs_fused(machine, compiled, *inputs)


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="there, plain torch.compile gets it wrong")
def test_an_input_whose_padding_is_nil_only_in_the_example(machine):
    def function(x, w, v):
        y = x.cos()
        return y @ v, (y @ w).relu()

    compiled = torch.compile(function, mode=MODE, dynamic=True)
    for k in (128, 72, 136):
        inputs = machine.new(40, k), machine.new(k, N), machine.new(k, 16)
        with inductor.patch(pad_dynamic_shapes=True, disable_padding_cpu=False):
            assert_agrees(compiled(*inputs), function, inputs)
        assert runs_fused(machine, compiled, *inputs)


@pytest.mark.parametrize("name", ["gpt2", "llama", "phi3"])
def test_training_is_fused_forward_and_backward(machine, name):
    model = models.mlp(name, K).to(machine.device, torch.bfloat16)
    compiled = torch.compile(model, mode=MODE, dynamic=True)
    for turn, size in enumerate([(3, 21), (2, 3), (5, 111)]):
        with serving() if turn else torch.compiler.set_stance("default"):
            models.assert_trains_as_eager(model, compiled, x := machine.new(*size, K))
            kernels = machine.launched(models.step, model, compiled, x)
        assert sum("_fused_" in kernel or "_gated_" in kernel for kernel in kernels) >= 2


@pytest.mark.gpu
@pytest.mark.parametrize("machine", ["gpu"], indirect=True)
def test_a_graph_is_captured_at_a_size_whose_code_no_call_has_run(machine):
    def function(x, w):
        return F.gelu(F.linear(x, w))

    compiled = torch.compile(function, mode=MODE, dynamic=True)
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        compiled(machine.new(40, K), machine.new(N, K))
    for n in (N, 99):
        inputs = machine.new(300, K), machine.new(n, K)
        with serving(), torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            out = compiled(*inputs)
        graph.replay()
        assert_agrees(out, function, inputs)
        assert runs_fused(machine, compiled, *inputs) == (n == N)


class Sized:
    """The stand-in, with a time for our kernels that depends on M. Its rivals take 10 us."""

    def __init__(self, stand_in):
        self.device, self.new = "cpu", lambda *shape: torch.randn(shape).bfloat16()
        self._stand_in, self.tuned = stand_in, []
        stand_in.worker.before = self._note
        self.fused_us = lambda m: 5.0
        stand_in.time_of = lambda c: self.fused_us(self.tuned[-1].m) if is_fused(c) else 5.0

    def _note(self, _, *arguments):
        self.tuned += [x.problem for x in arguments[:1] if hasattr(x, "problem")]

    def forms(self, function, compiled, lengths):
        """For each, whether our kernels are fused: none run where ATen does."""
        found = []
        for length in lengths:
            inputs = inputs_for(self, 2, length)
            assert_agrees(compiled(*inputs), function, inputs)
            found.append(
                [*map(is_fused, self._stand_in.launches_of(lambda x=inputs: compiled(*x)))]
            )
        return found


@pytest.fixture
def sized(stand_in):
    return Sized(stand_in)


@pytest.mark.parametrize("name", ["residual", "gated", "two outputs"])
def test_a_bucket_that_the_unfused_form_wins_runs_as_compiled_code(sized, name, monkeypatch):
    compiles, compile_ = set(), Alternative.compile
    monkeypatch.setattr(Alternative, "compile", lambda x: compiles.add(x) or compile_(x))
    sized.fused_us = lambda m: 20.0 if m <= 16 else 5.0
    compiled = torch.compile(FUNCTIONS[name], mode=MODE)
    assert sized.forms(FUNCTIONS[name], compiled, (20, 3, 100)) == [[True], [], [True]]
    assert [(d.problem.m, d.winner) for d in tune.decisions()] == [
        (16, "aten"),
        (40, "cutlass"),
        (256, "cutlass"),
    ]
    assert len(compiles) == 1


def test_unfused_code_does_not_read_a_side_that_it_has_written_over(sized):
    def function(x, w, b, y):
        side = F.linear(x, w)
        h = F.linear(side[..., :K].cos(), w)
        return h.relu() * side, h.tanh() + side

    sized.fused_us = lambda m: 20.0 if m <= 16 else 5.0
    compiled = torch.compile(function, mode=MODE)
    assert [True in x for x in sized.forms(function, compiled, (20, 3))] == [True, False]


@pytest.mark.parametrize(("small_us", "is_kept"), [(10.5, True), (12.0, False)])
def test_work_that_a_norm_would_take_in_is_fused_at_all_sizes_or_at_none(sized, small_us, is_kept):
    sized.fused_us = lambda m: small_us if m <= 16 else 5.0
    compiled = torch.compile(FUNCTIONS["norm"], mode=MODE)
    assert sized.forms(FUNCTIONS["norm"], compiled, (20, 3)) == [[is_kept]] * 2
    assert any("not fused with add" in d.reason for d in tune.decisions()) != is_kept


def test_such_work_is_tuned_no_further_once_a_bucket_is_lost_and_is_served_so(sized):
    sized.fused_us = lambda m: 12.0 if m == 256 else 5.0
    for length, on_miss in ((100, "tune"), (5, "error")):
        torch.compiler.reset()
        with inductor.patch(cutlass_tune_on_miss=on_miss):
            compiled = torch.compile(FUNCTIONS["norm"], mode=MODE)
            assert sized.forms(FUNCTIONS["norm"], compiled, [length]) == [[False]]
    assert [problem.m for problem in sized.tuned if problem.epilogue] == [200, 256]


def test_a_fusion_that_loses_everywhere_leaves_its_gemm_to_be_tuned(sized):
    sized.fused_us = lambda m: 20.0
    compiled = torch.compile(FUNCTIONS["gelu"], mode=MODE)
    assert sized.forms(FUNCTIONS["gelu"], compiled, (20, 3)) == [[False]] * 2


def two_layers(x, w, b, y):
    return F.linear(F.linear(x, w).relu(), w.T[:8])


def test_every_gemm_is_tuned_at_the_example_first_and_then_outwards(sized):
    sized.forms(two_layers, torch.compile(two_layers, mode=MODE), [50])
    assert [(p.m, p.n) for p in sized.tuned] == [(m, n) for m in (100, 256, 16) for n in (N, 8)]


DEFAULTS = {
    "cutlass_tune_dynamic_buckets": list(Settings.buckets),
    "cutlass_max_profiling_configs": None,
}


def stored():
    return [entry.decision for entry in store.all_entries(current_settings().cache_dir)]


def test_default_buckets_check_a_few_kernels_once_and_neighbours_merge(sized, stand_in):
    checked = []
    stand_in.time_of = lambda candidate: 5.0
    stand_in.worker.before = lambda call, *x: checked.extend(x[:1] * (call is stage.vet))
    with inductor.patch(DEFAULTS):
        sized.forms(FUNCTIONS["gelu"], torch.compile(FUNCTIONS["gelu"], mode=MODE), [500])
    entries = stored()
    assert len(entries) == 11 > len(tune.decisions())
    assert tune.decisions()[-1].reason.startswith("for M up to 8192: ")
    surveyed = [decision.measured for decision in entries if decision.problem.m != 1000]
    assert max(map(len, surveyed)) <= 7
    kernels = [(candidate.kernel, candidate.split) for candidate in checked]
    assert {(x.kernel, x.split) for measured in surveyed for x in measured} <= set(kernels)
    assert len(set(kernels[24:]) - set(kernels[:24])) == len(kernels) - 24 > 0


def test_training_has_no_default_bucket_for_very_few_rows(sized):
    x, w = sized.new(100, K).requires_grad_(), sized.new(N, K)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=128)
    with inductor.patch(DEFAULTS), torch.enable_grad():
        torch.compile(lambda x: F.linear(x, w), mode=MODE)(x).backward(sized.new(100, N))
    assert sorted(decision.problem.m for decision in stored()) == [64, 64, 100, 100, 128, 128]


def test_a_kernel_that_only_an_unseen_size_needs_is_checked_too(sized, stand_in):
    sound = set()

    def corrupt(candidate, out):
        sound.update([candidate.kernel] * (len(sized.tuned) == 1))
        out.add_(candidate.kernel not in sound)

    stand_in.corrupt, stand_in.time_of = corrupt, lambda c: 5.0 if c.kernel in sound else 1.0
    with inductor.patch(DEFAULTS):
        compiled = torch.compile(FUNCTIONS["gelu"], mode=MODE)
        assert sized.forms(FUNCTIONS["gelu"], compiled, [500, 2]) == [[True]] * 2
    assert {f.kind for decision in stored() for f in decision.failures} == {"wrong_result"}


def test_with_default_settings_every_size_agrees_with_eager(machine):
    function = FUNCTIONS["residual"]
    with inductor.patch(DEFAULTS):
        compiled = torch.compile(function, mode=MODE)
        for length in (300, 2, 9, 17, 33, 100, 1111, 9000):
            assert_agrees(compiled(*(inputs := inputs_for(machine, 2, length))), function, inputs)
            assert runs_fused(machine, compiled, *inputs)
    assert not any(decision.failures for decision in stored())


def test_the_static_compiles_winner_is_tried_when_a_length_changes(sized, stand_in):
    def time_of(candidate):
        return 5.0 if "_128x128x64_1x1_pingpong" in candidate.kernel else 6.0

    stand_in.time_of, w = time_of, sized.new(256, K)
    compiled = torch.compile(lambda x: F.linear(x, w).relu(), mode=MODE)
    with inductor.patch(cutlass_max_profiling_configs=1000):
        compiled(sized.new(300, K))
    (static,) = tune.decisions(reset=True)
    compiled(sized.new(400, K))
    assert {decision.candidate.kernel for decision in tune.decisions()[1:]} == {
        static.candidate.kernel
    }


def test_stored_buckets_serve_another_first_size_and_a_cached_graph_has_its_unfused_code(sized):
    sized.fused_us = lambda m: 20.0 if m <= 16 else 5.0
    function = FUNCTIONS["gelu"]
    for length, level in ((20, 2), (20, 2), (77, 0)):
        torch.compiler.reset()
        torch._inductor.codecache.PyCodeCache.cache_clear()
        with inductor.patch(
            cutlass_tune_level=level, cutlass_tune_on_miss="tune" if level else "error"
        ):
            compiled = torch.compile(function, mode=MODE)
            assert sized.forms(function, compiled, (length, 3)) == [[True], []]
        assert len(sized.tuned) == 3


@pytest.mark.parametrize("name", ["norm", "stacked", "each position"])
def test_no_guard_is_added(sized, name):
    def guards(**options):
        found = []

        def backend(module, inputs):
            compiled = compile_fx(module, inputs, config_patches={"max_autotune": True, **options})
            shape_env = next(x for x in inputs if isinstance(x, torch.SymInt)).node.shape_env
            found.extend([{str(g.expr) for g in shape_env.guards}, dict(shape_env.var_to_range)])
            return compiled

        torch.compiler.reset()
        torch.compile(FUNCTIONS[name], backend=backend)(*inputs_for(sized, 3, 21))
        return found

    assert guards() == guards(cutlass_tune_enabled=False)
    assert fused()


def test_under_dynamic_true_a_weights_size_is_not_the_one_in_buckets(sized):
    step = with_gradients(torch.compile(lambda x, y, w: [F.linear(x, w)], mode=MODE, dynamic=True))
    step(sized.new(40, K), sized.new(40, N), sized.new(N, K))
    assert len(sized.tuned) == 9
    assert all(sorted({p.m, p.n, p.k} - {16, 40, 256}) == [K, N] for p in sized.tuned)
