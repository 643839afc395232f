"""Whole compiles that both the CPU stand-in and the GPU must get right.

A subclass gives ``device``, and ``launched``: the names of our kernels that a call launches.
"""

import re

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config as inductor
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import run_and_get_code

import torch_cutlass_tune as tune

from . import models
from .chains import assert_agrees, assert_as_exact_as_eager
from .graphs import Graph, accumulated, with_gradients

MODE = "max-autotune-no-cudagraphs"
FORCED = {
    "cutlass_tune_fuse_epilogues": "always",
    "cutlass_max_profiling_configs": 1,
    "max_autotune_gemm_backends": "CUTLASS",
}


def fused():
    return [decision for decision in tune.decisions() if decision.fused]


def bias_gelu(x, w, b):
    return F.gelu(F.linear(x, w, b))


@torch.library.custom_op("cutlass_tune_tests::fill_with_opposites", mutates_args=["a", "b"])
def fill_with_opposites(a: torch.Tensor, b: torch.Tensor, x: torch.Tensor) -> None:
    a.copy_(x)
    b.copy_(-x)


def writes_in_place(code):
    return bool(re.search(r"(buf\d+)\b.*, out=(reinterpret_tensor\()?\1\b", code))


class ReluToTanh(CustomGraphPass):
    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default):
            with graph.inserting_before(node):
                other = graph.call_function(torch.ops.aten.tanh.default, node.args)
            other.meta = node.meta
            node.replace_all_uses_with(other)
            graph.erase_node(node)

    def uuid(self):
        return "relu to tanh"


class Compiles:
    @pytest.fixture(autouse=True)
    def _forced(self, backend):
        with inductor.patch(FORCED):
            yield

    def new(self, *shape):
        return torch.randn(shape, device=self.device).bfloat16()

    def linear(self):
        return self.new(2, 72, 64), self.new(96, 64) / 8, self.new(96)

    def assert_fused_kernels_run(self, call, count=1):
        kernels = {decision.candidate.kernel for decision in fused()}
        assert len(fused()) == count, [d.reason for d in tune.decisions()]
        assert kernels <= self.launched(call)
        assert not any(decision.failures for decision in tune.decisions())

    def check(self, function, *inputs, count=1):
        compiled = torch.compile(function, mode=MODE, dynamic=False)
        assert_agrees(compiled(*inputs), function, inputs)
        self.assert_fused_kernels_run(lambda: compiled(*inputs), count)
        return compiled

    def test_an_activation_is_fused_and_reported(self):
        self.check(bias_gelu, *self.linear())
        (decision,) = tune.decisions()
        assert (decision.winner, decision.fused) == ("cutlass", ("add", "mul", "erf"))
        assert str(decision.problem) == "addmm 144x96x64 bfloat16 + add, mul, erf"
        assert (tune.stats().fusions, tune.stats().timings) == (1, 1)

    def test_intermediates_with_other_users_are_all_written(self):
        def function(x, w, b):
            y = F.linear(x, w, b)
            h = y.relu()
            return y, h, h.float() * 2, h.mT, y.tanh().sum(1)

        outputs = self.check(function, *self.linear())(*self.linear())
        assert len(fused()[0].problem.outputs()) == 3
        assert outputs[3].stride() == (72 * 96, 1, 96)

    def test_a_mutated_input_may_be_a_side_input(self):
        def function(x, w, total):
            total.add_(F.linear(x, w).relu())
            x.mul_(2)
            return total * 2

        x, w, _ = self.linear()
        ours = [x, w, self.new(2, 72, 96)]
        eager, exact = [t.clone() for t in ours], [t.double() for t in ours]
        compiled = torch.compile(function, mode=MODE)
        results = compiled(*ours), function(*eager), function(*exact)
        for triple in (results, *zip(ours, eager, exact, strict=True)):
            assert_as_exact_as_eager(*triple)
        self.assert_fused_kernels_run(lambda: compiled(*ours))

    def test_all_inputs_may_share_one_buffer(self):
        square = self.new(128, 128) / 4
        self.check(lambda a, b, c: (a @ b).tanh() * a + c, square, square.T, square[0])

    @pytest.mark.parametrize("other_use", [None, "returned", "read later", "as A", "transposed"])
    def test_it_writes_over_a_side_input_only_if_nothing_else_needs_it(self, other_use):
        def function(x, w):
            side = w @ x
            y = ((side if other_use == "as A" else side.cos()) @ w).relu()
            y = y * (side.T if other_use == "transposed" else side)
            return {"returned": (y, side), "read later": side @ y}.get(other_use, y)

        _, (code,) = run_and_get_code(self.check, function, *self.new(2, 64, 64) / 8)
        assert writes_in_place(code) == (other_use is None)

    def test_the_last_kernel_of_a_graph_may_write_in_place(self):
        def function(x, w):
            side = x @ w
            return (side.cos() @ side.sin()).relu() + side

        _, (code,) = run_and_get_code(self.check, function, *self.new(2, 64, 64) / 2)
        assert writes_in_place(code)

    @pytest.mark.filterwarnings("ignore:.*complex operators")
    def test_it_does_not_write_over_a_side_input_that_an_output_aliases(self):
        def function(x, w):
            side = x.to(torch.promote_types(x.dtype, torch.float32)).cumsum(0)
            alias = torch.view_as_real(torch.view_as_complex(side.view(64, 32, 2)))
            return alias, (x @ w).relu() * side

        self.check(function, *self.new(2, 64, 64))

    def test_it_does_not_write_over_a_side_input_that_other_tiles_read(self):
        def function(x, w):
            positions = x[0] @ w  # as large as the output, but twice as wide
            y = (x + positions.mean()) @ w
            return (y + positions)[..., :64] * y[..., 64:]

        inputs = self.new(2, 256, 64), self.new(64, 128) / 8
        _, (code,) = run_and_get_code(self.check, function, *inputs)
        assert not writes_in_place(code)

    def test_a_constant_that_was_mutated_is_read_from_memory(self):
        def function(x, w):
            total = accumulated(torch.zeros_like(x), x)
            return (x @ w).relu() + total

        self.check(function, *self.new(2, 64, 64))

    def test_inputs_that_were_made_alike_and_then_mutated_are_no_pair(self):
        def function(x, w, v):
            a, b = torch.empty_like(x), torch.empty_like(x)
            fill_with_opposites(a, b, x)
            return F.silu(a @ w) * (b @ v)

        self.check(function, *self.new(3, 64, 64))

    def test_two_dropouts_of_one_input_are_no_pair(self):
        def function(x, w):
            return (F.dropout(x) @ w - F.dropout(x) @ w).abs()

        inputs = self.new(2, 64, 64)
        with inductor.patch(fallback_random=True):
            compiled = torch.compile(function, mode=MODE)
            assert compiled(*inputs).mean() > 1
        self.assert_fused_kernels_run(lambda: compiled(*inputs))

    def test_a_pair_may_leave_work_of_the_kernel_before_it_unused(self):
        def function(x, w, v, scale):
            h = x @ w
            return F.silu((h * scale[:, None]) @ w) * ((h * scale[:, None]) @ v)

        self.check(function, *self.new(3, 64, 64) / 4, self.new(64), count=2)

    def test_a_result_may_go_to_a_sum_of_two_products(self):
        self.check(lambda x, y, w, v: (x @ w).relu() @ v + y @ w, *self.new(4, 64, 64), count=2)

    @pytest.mark.parametrize("seed", range(8))
    def test_random_graphs_agree_with_eager(self, seed):
        is_trained = seed % 4 == 0
        graph = Graph.random(seed, differentiable=is_trained)
        wrap = with_gradients if is_trained else lambda function: function
        compiled, inputs = wrap(torch.compile(graph, mode=MODE)), graph.inputs(self.device)
        assert_agrees(compiled(*inputs), wrap(graph), inputs)
        self.assert_fused_kernels_run(lambda: compiled(*inputs), len(fused()) or 1)

    def test_an_input_that_inductor_has_padded_is_read_where_it_lies(self):
        def function(x, w, v):
            wide = x.cos()
            return (wide @ w).relu(), wide @ v

        self.check(function, self.new(64, 1032), self.new(1032, 32) / 32, self.new(1032, 16))

    def test_the_parts_of_a_concatenation_may_be_inputs_and_outputs(self):
        def function(x, w):
            y = x.sin()
            return torch.cat([y, (y @ w).relu() + y, x], dim=1)

        self.check(function, self.new(40, 64), self.new(64, 64) / 8)

    def test_an_input_that_inductor_has_misaligned_is_copied(self):
        def function(x, w, pad):
            y = x.sin()
            return torch.cat([pad, y], dim=1), (y @ w).relu()

        self.check(function, self.new(40, 64), self.new(64, 64), self.new(40, 3))

    def test_an_input_may_be_part_of_a_concatenation_that_grows(self):
        def function(x, w, past):
            y = x.sin()
            return torch.cat([y, past], dim=1), (y @ w).relu()

        compiled = torch.compile(function, mode=MODE)
        for length in (16, 48, 8):
            inputs = self.new(40, 64), self.new(64, 64), self.new(40, length)
            torch._dynamo.mark_dynamic(inputs[2], 1)
            assert_agrees(compiled(*inputs), function, inputs)
        self.assert_fused_kernels_run(lambda: compiled(*inputs))

    def test_a_whole_llama_is_fused_and_gives_eagers_logits(self):
        transformers = pytest.importorskip("transformers")
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
        config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=96)
        model = transformers.LlamaForCausalLM(config).to(self.device, torch.bfloat16).eval()
        tokens = torch.randint(96, (2, 40), device=self.device)
        compiled = torch.compile(model, mode=MODE)
        with torch.no_grad():
            actual, eager = compiled(tokens).logits, model(tokens).logits
            self.assert_fused_kernels_run(lambda: compiled(tokens), len(fused()))
            assert_as_exact_as_eager(actual, eager, model.double()(tokens).logits)
        assert [decision.problem.epilogue.products for decision in fused()].count(2) == 1

    def test_fusion_works_inside_a_branch(self):
        def function(x, w, b):
            return torch.cond(
                b.sum() < 1e6, bias_gelu, lambda x, w, b: x.new_zeros(2, 72, 96), (x, w, b)
            )

        inputs = self.linear()
        compiled = torch.compile(function, mode=MODE, dynamic=False)
        assert_agrees(compiled(*inputs), bias_gelu, inputs)
        self.assert_fused_kernels_run(lambda: compiled(*inputs))

    @pytest.mark.parametrize("when", ["before enable", "after enable", "per compile"])
    def test_the_users_own_pass_runs_first(self, when):
        own = {"post_grad_custom_post_pass": ReluToTanh()}
        tune.disable() if when == "before enable" else None
        with inductor.patch({} if when == "per compile" else own):
            tune.enable()
            options = {"max_autotune": True, **(own if when == "per compile" else {})}
            compiled = torch.compile(lambda x, w, b: F.linear(x, w, b).relu(), options=options)
            inputs = self.linear()
            assert_agrees(compiled(*inputs), lambda *args: F.linear(*args).tanh(), inputs)
        self.assert_fused_kernels_run(lambda: compiled(*inputs))
        assert fused()[0].fused == ("add", "tanh")

    @pytest.mark.parametrize("name", models.NAMES)
    def test_an_mlp_of_transformers_is_fused_for_inference(self, name):
        model, x = models.mlp(name, 64).to(self.device).bfloat16().eval(), self.new(2, 72, 64)
        compiled = torch.compile(model, mode=MODE)
        with torch.no_grad():
            actual, eager = compiled(x), model(x)
            self.assert_fused_kernels_run(lambda: compiled(x))
            assert_as_exact_as_eager(actual, eager, model.double()(x.double()))
        epilogue = fused()[0].problem.epilogue
        assert (epilogue.products, len(epilogue.stores)) == (1 + (name in models.GATED), 1)

    @pytest.mark.parametrize(
        ("name", "how"),
        [
            *((name, "bfloat16") for name in models.NAMES),
            *((name, "autocast") for name in models.NAMES[:4]),
            *((name, "checkpoint") for name in ("gpt2", "llama")),
        ],
    )
    def test_an_mlp_of_transformers_is_fused_for_training(self, name, how):
        autocast = how != "bfloat16"
        dtype = torch.float32 if autocast else torch.bfloat16
        model, x = models.mlp(name, 64).to(self.device, dtype), self.new(2, 72, 64).to(dtype)
        function = models.checkpointed(model) if how == "checkpoint" else model
        compiled = torch.compile(function, mode=MODE)
        models.assert_trains_as_eager(model, compiled, x, autocast)
        self.assert_fused_kernels_run(
            lambda: models.step(model, compiled, x, autocast), len(fused())
        )

        stores = [[dtype for dtype, _ in d.problem.epilogue.stores] for d in fused()]
        products = 1 + (name in models.GATED)
        assert ["bfloat16"] * (products + 1) in stores  # with the pre-activations
        hidden = [d for d in fused() if (d.problem.m, d.problem.n) == (144, 256)]
        assert any(side.strides[1] for d in hidden for side in d.problem.epilogue.sides)
        assert any(d.fused == ("float32",) and d.problem.k == 144 for d in fused()) == autocast
