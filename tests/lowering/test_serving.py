"""What serving needs besides kernels: one row, other modes, and cheap launches."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config as inductor
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import torch_cutlass_tune as tune
from tests.helpers import assert_matches, our_kernels_profiled
from torch_cutlass_tune.lowering import idle

from .test_compile import MODE, new


def linear(x, w):
    return F.linear(x, w)


def stays_a_gemm(function, x_shape=(1, 64), w_shape=(72, 64), w_dtype=torch.bfloat16, **settings):
    with FakeTensorMode():
        x = torch.empty(x_shape, dtype=torch.bfloat16, device="cuda:0")
        w = torch.empty(w_shape, dtype=w_dtype, device="cuda:0")
        with inductor.patch(max_autotune=True, coordinate_descent_tuning=True, **settings):
            graph = make_fx(function, select_decomp_table())(x, w).graph
    return any(node.target is torch.ops.aten.mm.default for node in graph.nodes)


def test_one_row_stays_a_gemm_only_where_we_can_take_it(stand_in):
    assert stays_a_gemm(linear)
    assert not stays_a_gemm(linear, cutlass_tune_enabled=False)
    assert not stays_a_gemm(linear, fx_wrapper=True)
    assert not stays_a_gemm(linear, cutlass_max_profiling_configs=0)
    assert not stays_a_gemm(linear, (1, 63), (72, 63))
    assert not stays_a_gemm(linear, (40, 64), (1, 64))


def test_one_row_by_a_quantised_weight_stays_a_gemm(stand_in):
    def stays(widen, dtype=torch.int8, *, trains=False):
        with torch.set_grad_enabled(trains):
            return stays_a_gemm(lambda x, w: linear(x, widen(w)), w_dtype=dtype)

    assert stays(lambda w: w.bfloat16())
    assert not stays(lambda w: w.bfloat16(), trains=True)
    assert not stays(lambda w: w.bfloat16().tanh())
    assert not stays(lambda w: w.bfloat16(), torch.float32)


@pytest.mark.parametrize("has_bias", [False, True])
def test_one_row_with_its_activation(machine, has_bias):
    def function(x, w, *bias):
        return F.linear(x, w, *bias).relu()

    inputs = (machine.new(1, 1, 520), machine.new(264, 520), *[machine.new(264)] * has_bias)
    with inductor.patch(cutlass_tune_fuse_epilogues="always"):
        compiled = torch.compile(function, mode=MODE)
        assert_matches(compiled(*inputs), function(*(x.double() for x in inputs)))
    (decision,) = tune.decisions()
    assert "relu" in decision.fused
    assert machine.launched(compiled, *inputs) == {decision.candidate.kernel}


def test_always_tunes_against_aten_in_the_default_mode(stand_in):
    def function(x, w, bias):
        return F.linear(x, w, bias), F.linear(x[:32], w[:64]).tanh()

    tune.enable(always=True)
    tune.enable()
    inputs = new(40, 64), new(72, 64), new(72)
    with inductor.patch(max_autotune_gemm_backends="ATEN,TRITON"):
        compiled = torch.compile(function)
        for pair in zip(compiled(*inputs), function(*(x.double() for x in inputs)), strict=True):
            assert_matches(*pair, roundings=2)
    assert len(stand_in.launches_of(lambda: compiled(*inputs))) == 2
    assert [{f.backend for f in d.finalists} for d in tune.decisions()] == [{"aten", "cutlass"}] * 2

    tune.disable()
    tune.enable()
    assert not tune.config.cutlass_tune_always


def test_always_must_be_a_switch():
    with pytest.raises(ValueError, match="always must be True or False"):
        tune.enable(always="yes")
    assert not tune.config.cutlass_tune_enabled


@pytest.mark.parametrize("first_mode", ["default", MODE])
def test_one_warning_if_max_autotune_is_never_on(stand_in, caplog, monkeypatch, first_mode):
    monkeypatch.setattr(idle, "_has_tuned", False)
    for n, mode in ((72, first_mode), (80, "default")):
        torch.compile(linear, mode=mode, dynamic=False)(new(40, 64), new(n, 64))
    assert caplog.text.count("enable(always=True)") == (first_mode == "default")


@pytest.mark.parametrize(
    ("host_us", "uses_graphs", "winner"),
    [(9.0, False, "cutlass"), (11.0, False, "aten"), (11.0, True, "cutlass")],
)
def test_the_library_stays_if_our_launch_eats_the_gain(stand_in, host_us, uses_graphs, winner):
    stand_in.host_us = host_us
    inputs = new(40, 64), new(72, 64)
    for source in ("tuned", "stored"):  # one stored decision serves both ways of launching
        graphs = uses_graphs == (source == "stored")
        torch.compiler.reset()
        compiled = torch.compile(
            linear, options={"max_autotune": True, "triton.cudagraphs": graphs}
        )
        compiled(*inputs)
    decision = tune.decisions()[-1]
    assert (decision.winner, decision.source) == (winner, "stored")
    assert ("costs the host 11.0 us" in decision.reason) == (winner == "aten")
    assert len(stand_in.launches_of(lambda: compiled(*inputs))) == (winner == "cutlass")


def test_a_fusion_s_contest_shares_its_tuning_with_a_graph_that_uses_cuda_graphs(stand_in):
    stand_in.ours_us = 11.0
    options = {"max_autotune": True, "triton.cudagraphs": True, "autotune_local_cache": False}
    torch.compile(lambda x, w: linear(x, w).tanh(), options=options)(new(40, 64), new(72, 64))
    assert tune.stats().timings == 2 * tune.config.cutlass_max_profiling_configs


@pytest.mark.gpu
@pytest.mark.usefixtures("enabled")
def test_tensors_that_are_not_on_the_current_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x, w = new(40, 64).to("cuda:1"), new(72, 64).to("cuda:1")
    with inductor.patch(max_autotune_gemm_backends="CUTLASS", cutlass_max_profiling_configs=1):
        compiled = torch.compile(linear, mode=MODE)
        assert_matches(compiled(x, w), linear(x.double(), w.double()))
    assert torch.cuda.current_device() == 0
    assert our_kernels_profiled(lambda: compiled(x, w)) == {tune.decisions()[0].candidate.kernel}


@pytest.mark.gpu
@pytest.mark.usefixtures("enabled")
@pytest.mark.parametrize("batch", [1, 4])
def test_generate_on_a_llama_with_a_static_cache(batch):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=1024, num_hidden_layers=2, **sizes)
    )
    model.cuda().bfloat16().eval()
    prompt = torch.randint(3, 1024, (batch, 8), device="cuda")

    def generate():
        return model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            min_new_tokens=8,
            max_new_tokens=8,
            do_sample=False,
            cache_implementation="static",
            return_dict_in_generate=True,
            output_logits=True,
        )

    tune.enable(always=True)
    # Inductor times whether to pad 4 rows to 8, and may go either way.
    with inductor.patch(
        max_autotune_gemm_backends="CUTLASS", cutlass_max_profiling_configs=1, shape_padding=False
    ):
        result = generate()
        launched = our_kernels_profiled(generate)
    ours = [d for d in tune.decisions() if d.problem.dtype == "bfloat16"]
    assert {(d.problem.m, d.winner) for d in ours} == {(batch, "cutlass")}
    assert launched == {d.candidate.kernel for d in ours if d.candidate}

    # Near-ties may pick other tokens, so the reference follows those that were picked.
    with torch.no_grad():
        expected = model.double()(result.sequences[:, :-1]).logits[:, -8:]
    assert (torch.stack(result.logits, 1) - expected).norm() / expected.norm() < 2e-2
