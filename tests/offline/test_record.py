"""A recorded GEMM, tuned without its program, must be the one that the program looks for."""

import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config as inductor

import torch_cutlass_tune as tune
from tests.helpers import ROOT, carve_out
from tests.lowering.fusion import models
from tests.lowering.fusion.chains import assert_agrees
from tests.lowering.fusion.test_experts import experts_of, routed
from tests.ops import OPS, tf32
from torch_cutlass_tune.store import record

from .commands import data, invoke, refusal

MODE = "max-autotune-no-cudagraphs"
SAMPLE = ROOT / "tests" / "data" / "record_format_1.json"


def masked(x, w, b):
    y = F.linear(x, w, b)
    return y.masked_fill(y < 0, -torch.inf).softmax(-1)


LAYER = ((48, 64), (80, 64), (80,))
PROGRAMS = {
    "bias": (F.linear, LAYER),
    "one_row": (F.linear, ((1, 64), (80, 64), (80,))),
    "row_bias": (lambda x, w, b: torch.addmm(b, x, w), ((1, 64), (64, 80), (1, 80))),
    "expanded_bias": (lambda x, w, b: torch.addmm(b.expand(48, 80), x, w.T), LAYER),
    "views": (lambda x: x[:, :64] @ x[:, 64:].T, ((48, 128),)),
    "scaled": (lambda a, b, c: torch.baddbmm(c, a, b, alpha=2, beta=0.5), [(3, 64, 64)] * 3),
    "gelu": (lambda *x: F.gelu(F.linear(*x), approximate="tanh"), LAYER),
    "gated": (lambda x, g, u: F.silu(x @ g.T) * (x @ u.T), ((48, 64), (80, 64), (80, 64))),
    "before_a_norm": (lambda *x: F.layer_norm(F.linear(*x).relu(), (80,)), LAYER),
    "before_a_softmax": (masked, LAYER),
    "a_log_sum_exp": (lambda *x: F.linear(*x).logsumexp(-1), LAYER),
}


@pytest.fixture
def rivals(machine):
    with inductor.patch(max_autotune_gemm_backends="ATEN,CUTLASS"):
        yield


def round_trip(run, path):
    """Records, tunes the record, and returns the decisions that ``run`` is then served."""
    with inductor.patch(cutlass_tune_record_file=path):
        run()
    assert (tune.stats().timings, tune.stats().builds) == (0, 0)
    assert {result["status"] for result in data("tune", path)} <= {"tuned", "stored"}

    for level in (2, 0):
        torch.compiler.reset()
        tune.decisions(reset=True)
        tune.stats(reset=True)
        with inductor.patch(cutlass_tune_level=level, cutlass_tune_on_miss="error"):
            run()
        assert {decision.source for decision in tune.decisions()} == {"stored"}
        assert tune.stats().timings == 0
    return tune.decisions()


@pytest.mark.parametrize("name", ["gated", "before_a_norm"])
def test_a_dynamic_fusion_finds_every_bucket_that_was_tuned_from_its_record(
    name, machine, rivals, tmp_path
):
    function, (_, *shapes) = PROGRAMS[name]
    inputs = [machine.new(*shape) for shape in ((3, 16, 64), *shapes)]
    torch._dynamo.mark_dynamic(inputs[0], [0, 1])

    def run():
        assert_agrees(torch.compile(function, mode=MODE)(*inputs), function, inputs)

    with inductor.patch(cutlass_tune_dynamic_buckets=[16, 256]):
        decisions = round_trip(run, tmp_path / "record.json")
    assert [decision.problem.m for decision in decisions] == [15, 48, 255]
    assert machine.device == "cuda" or all(decision.fused for decision in decisions)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_finds_what_was_tuned_from_its_record(name, machine, rivals, tmp_path):
    function, shapes = PROGRAMS[name]
    inputs, launched = [machine.new(*shape) for shape in shapes], []

    def run():
        compiled = torch.compile(function, mode=MODE)
        compiled(*inputs)
        launched[:] = machine.launched(compiled, *inputs)

    with inductor.patch(cutlass_tune_stock_fallback=False):
        *lost, decision = round_trip(run, tmp_path / "record.json")
    assert launched == [decision.candidate.kernel]
    assert all(x.problem.has_statistics and not x.fused for x in lost)  # as a GPU's timing may go


@pytest.mark.parametrize("name", ["bias", "one_row", "row_bias", "expanded_bias", "before_a_norm"])
def test_the_rivals_are_those_of_the_program(name, machine, rivals, tmp_path):
    function, shapes = PROGRAMS[name]
    inputs = [machine.new(*shape) for shape in shapes]
    backends = (
        "ATEN,TRITON" if machine.device == "cuda" and name in ("bias", "before_a_norm") else "ATEN"
    )
    with inductor.patch(max_autotune_gemm_backends=backends):
        (decision,) = round_trip(
            lambda: torch.compile(function, mode=MODE)(*inputs), tmp_path / "record.json"
        )
    assert "aten" in {finalist.backend for finalist in decision.finalists}


def test_one_row_by_8_bit_codes_meets_the_reduction_in_its_record(stand_in, tmp_path):
    x, codes = torch.randn(1, 64).bfloat16(), torch.randint(-9, 9, (80, 64), dtype=torch.int8)

    def run():
        torch.compile(lambda x, codes: F.linear(x, codes.to(x.dtype)), mode=MODE)(x, codes)

    (decision,) = round_trip(run, tmp_path / "record.json")
    assert "reduction" in {finalist.name for finalist in decision.finalists}


@pytest.mark.parametrize("name", ["fp8_fast_bias", "e4m3_by_e5m2", "int8", "tf32_addmm"])
def test_other_dtypes_are_tuned_as_they_were_recorded(name, machine, tmp_path):
    op = replace(OPS[name], per_row=machine.device == "cuda" and OPS[name].per_row)
    tensors = op.tensors(48, 80, 64, machine.device)

    def run():
        with tf32():  # which the command does not have
            compiled = torch.compile(lambda *x: op(*x), mode=MODE)
            op.assert_right(compiled(*tensors.values()), tensors)

    (decision,) = round_trip(run, tmp_path / "record.json")
    assert decision.problem == op.problem(tensors)


def test_each_bucket_of_a_dynamic_gemm_is_recorded(machine, rivals, tmp_path):
    x, w, b = (machine.new(*shape) for shape in LAYER)
    torch._dynamo.mark_dynamic(x, 0)
    with inductor.patch(cutlass_tune_dynamic_buckets=[16, 256]):
        decisions = round_trip(
            lambda: torch.compile(lambda *x: F.linear(*x), mode=MODE)(x, w, b), tmp_path / "r.json"
        )
    assert [decision.problem.m for decision in decisions] == [16, 48, 256]

    torch.compiler.reset()
    tune.decisions(reset=True)
    torch._dynamo.mark_dynamic(x := machine.new(50, 64), 0)
    strict = {"cutlass_tune_level": 0, "cutlass_tune_on_miss": "error", "fx_graph_cache": False}
    with inductor.patch(cutlass_tune_dynamic_buckets=[16, 256], **strict):
        torch.compile(lambda *x: F.linear(*x), mode=MODE)(x, w, b)
    assert [decision.problem.m for decision in tune.decisions()] == [16, 256]


def test_a_training_step_is_recorded_with_its_backward(machine, rivals, tmp_path):
    model = models.mlp("llama", 64).to(machine.device, torch.bfloat16)
    x = machine.new(2, 24, 64)
    decisions = round_trip(
        lambda: models.step(model, torch.compile(model, mode=MODE), x), tmp_path / "record.json"
    )
    assert len(decisions) >= 5


def test_reserved_sms_and_tuning_outside_max_autotune_are_recorded(machine, rivals, tmp_path):
    inputs = [machine.new(*shape) for shape in LAYER]

    def run():
        with carve_out(8), inductor.patch(cutlass_tune_always=True):
            torch.compile(lambda *x: F.linear(*x))(*inputs)

    round_trip(run, path := tmp_path / "record.json")
    (item,) = record.loads(path.read_bytes(), path)
    assert (item.reserved_sms, item.max_autotune) == (8, False)


def test_a_record_grows_and_lists_each_gemm_once_even_from_a_warm_cache(stand_in, tmp_path):
    path = tmp_path / "record.json"

    def compile_mm(m):
        torch.compiler.reset()
        torch.compile(lambda a, b: a @ b, mode=MODE)(*torch.ones(2, m, m, dtype=torch.bfloat16))

    compile_mm(64)
    with inductor.patch(cutlass_tune_record_file=path):
        compile_mm(64)
        path.unlink()
        for m in (64, 32, 64):
            compile_mm(m)
    assert data("tune", path, "--dry-run") == ["mm 64x64x64 bfloat16", "mm 32x32x32 bfloat16"]


def test_a_file_that_is_no_record_is_left_alone(stand_in, tmp_path, caplog):
    (path := tmp_path / "train.py").write_text("print('mine')")
    with inductor.patch(cutlass_tune_record_file=path):
        torch.compile(lambda a, b: a @ b, mode=MODE)(*torch.ones(2, 64, 64, dtype=torch.bfloat16))
    assert path.read_text() == "print('mine')"
    assert "is not a cutlass-tune record" in caplog.text


def test_the_sample_of_format_1_opens_whole_and_is_tuned(stand_in, tmp_path):
    items = record.loads(SAMPLE.read_bytes(), SAMPLE)
    record.add(copy := tmp_path / "copy.json", items)
    expected = json.loads(SAMPLE.read_text()) | {"format": record.KIND.format}
    assert json.loads(copy.read_text()) == expected
    kinds = {(item.fusion is not None, item.is_bucket) for item in items}
    assert kinds == {(True, False), (False, False), (False, True)}
    assert "0 failed" in invoke("tune", SAMPLE, "--backends", "ATEN").stdout


def test_the_sample_of_format_2_opens_whole(tmp_path):
    sample = SAMPLE.with_name("record_format_2.json")
    (item,) = record.loads(sample.read_bytes(), sample)
    assert item.unsplit_dtypes == ("bfloat16",)
    record.add(copy := tmp_path / "copy.json", [item])
    assert json.loads(copy.read_text())["gemms"] == json.loads(sample.read_text())["gemms"]


def test_the_sample_of_format_3_opens_whole_and_is_tuned(stand_in, tmp_path):
    sample = SAMPLE.with_name("record_format_3.json")
    items = record.loads(sample.read_bytes(), sample)
    assert items[0].problem.groups.size == 32
    assert items[-1].problem.experts.scatters
    record.add(copy := tmp_path / "copy.json", items)
    assert json.loads(copy.read_text())["gemms"] == json.loads(sample.read_text())["gemms"]
    assert "0 failed" in invoke("tune", sample, "--backends", "ATEN").stdout


def test_the_sample_of_format_4_opens_whole_and_is_tuned(stand_in, tmp_path):
    sample = SAMPLE.with_name("record_format_4.json")
    items = record.loads(sample.read_bytes(), sample)
    assert [len(part.terms) for part in items[0].problem.parts] == [1, 1]
    record.add(copy := tmp_path / "copy.json", items)
    assert json.loads(copy.read_text())["gemms"] == json.loads(sample.read_text())["gemms"]
    assert "0 failed" in invoke("tune", sample, "--backends", "ATEN").stdout


def test_the_sample_of_format_5_opens_whole_and_is_tuned(stand_in, tmp_path):
    sample = SAMPLE.with_name("record_format_5.json")
    (item,) = record.loads(sample.read_bytes(), sample)
    assert [part.heads.copies for part in item.problem.parts] == [1, 2, 2]
    record.add(copy := tmp_path / "copy.json", [item])
    assert json.loads(copy.read_text()) == json.loads(sample.read_text())
    assert "0 failed" in invoke("tune", sample, "--backends", "ATEN").stdout


def test_a_record_whose_keys_were_sorted_reads_the_same():
    sorted_keys = json.dumps(json.loads(SAMPLE.read_text()), sort_keys=True).encode()
    items, same = (record.loads(text, SAMPLE) for text in (SAMPLE.read_bytes(), sorted_keys))
    assert items == same
    assert [list(item.operands) for item in items] == [list(item.operands) for item in same]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 1', '"format": 99', "upgrade"),
        ("cutlass-tune record", "cutlass-tune export", "`cutlass-tune import`"),
        ('"is_bucket": true', '"is_bucket": "yes"', "is_bucket"),
        ('"k": ', '"k": 1', "the call is not"),
        ('"backends": "', '"backends": "\'; ', "not a list of backends"),
        ('"gemms": [', '"gemms": [[', "not JSON"),
    ],
)
def test_a_damaged_record_is_refused_by_cause(old, new, cause, tmp_path):
    (path := tmp_path / "record.json").write_text(SAMPLE.read_text().replace(old, new))
    assert cause in refusal("tune", path)


@pytest.mark.parametrize(
    ("op", "cause"),
    [
        ({"target": "os.system"}, "has no op"),
        ({"target": "aten._print.default", "args": ["hello"]}, "does not belong"),
        ({"args": ["'); print('"]}, "not an argument"),
        ({"args": [{"torch": "load"}]}, "not an argument"),
        ({"args": [{"value": 99}]}, "not an argument"),
    ],
)
def test_a_record_cannot_name_other_code(op, cause, stand_in, tmp_path):
    fields = json.loads(SAMPLE.read_text())
    fields["gemms"] = [next(item for item in fields["gemms"] if item["fusion"])]
    fields["gemms"][0]["fusion"]["whole"]["ops"][-1].update(op)
    (path := tmp_path / "record.json").write_text(json.dumps(fields))
    (result,) = data("tune", path, status=1)
    assert cause in result["reason"]


def test_the_gemms_around_a_norm_are_tuned_from_their_record(machine, rivals, tmp_path):
    def function(x, w, gain):
        return F.linear(F.rms_norm(F.linear(x, w).relu(), (64,), gain, 1e-6), w).tanh()

    inputs = machine.new(48, 64), machine.new(64, 64) / 8, machine.new(64)

    def run():
        assert_agrees(torch.compile(function, mode=MODE)(*inputs), function, inputs)

    assert any(x.problem.has_statistics for x in round_trip(run, tmp_path / "record.json"))


def test_quantised_weights_are_tuned_from_their_record(machine, rivals, tmp_path):
    x, codes, scales = machine.new(24, 128), (machine.new(64, 128) * 9).char(), machine.new(64, 4)

    column = machine.new(64)

    def function(x):
        grouped = (codes.to(x.dtype).view(64, 4, 32) * scales[..., None]).view(64, 128)
        return F.linear(x, grouped).relu(), torch._weight_int8pack_mm(x, codes, column)

    def run():
        for actual, eager in zip(torch.compile(function, mode=MODE)(x), function(x), strict=True):
            assert (actual - eager).float().norm() < 0.01 * eager.float().norm()

    decisions = round_trip(run, tmp_path / "record.json")
    assert any("int8 in groups of 32" in str(decision.problem) for decision in decisions)


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
def test_experts_are_tuned_from_their_record(machine, rivals, tmp_path, implementation):
    module, _ = experts_of("gpt_oss", implementation, machine.device)
    inputs = routed(machine, 8)

    @torch.no_grad()
    def run():
        actual = torch.compile(module, options={"max_autotune_gemm": True})(*inputs)
        torch.testing.assert_close(actual, module(*inputs), atol=0.03, rtol=0.03)

    decisions = round_trip(run, tmp_path / "record.json")
    assert any(x.problem.alternates and x.problem.experts.tables for x in decisions)
