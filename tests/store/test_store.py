import json
import re
from dataclasses import replace

import pytest

from tests.helpers import ROOT
from torch_cutlass_tune import store
from torch_cutlass_tune.core.problem import Operand, Problem

DATA = ROOT / "tests" / "data"
SAMPLE = DATA / f"decision_format_{store.FORMAT}.json"


@pytest.fixture
def entry(cache_dir):
    entry = store.read(DATA / "decision_format_7.json")
    store.save(cache_dir, entry)
    return entry


def test_the_sample_of_the_current_format_opens_whole(cache_dir):
    store.save(cache_dir, entry := store.read(SAMPLE))
    assert [(x.heads.size, x.heads.copies) for x in entry.key.problem.parts] == [
        (32, copies) for copies in (1, 2, 2)
    ]
    (path,) = cache_dir.glob("decisions/*/*")
    assert json.loads(path.read_text()) == json.loads(SAMPLE.read_text())


def test_the_sample_of_format_9_keeps_its_adapters():
    parts = store.read(DATA / "decision_format_9.json").key.problem.parts
    assert [(x.n, x.sum.scale, x.terms[0].k) for x in parts] == [(96, 0.3, 16)] * 2


def test_the_sample_of_format_8_keeps_its_int4_weight():
    problem = store.read(DATA / "decision_format_8.json").key.problem
    assert (problem.b_dtype, problem.groups.size, problem.groups.packing) == ("int4", 128, 4)


def with_heads(fields):
    return {"heads": None} | fields if "followed_by" in fields else fields


@pytest.mark.parametrize("version", range(1, store.FORMAT))
def test_the_sample_of_an_earlier_format_opens_whole(version, cache_dir):
    sample = DATA / f"decision_format_{version}.json"
    store.save(cache_dir, store.read(sample))
    (path,) = cache_dir.glob("decisions/*/*")

    expected = json.loads(sample.read_text(), object_hook=with_heads) | {"format": store.FORMAT}
    conditions, decision = expected["conditions"], expected["decision"]
    if version < 3:
        conditions["kernels"] = conditions["tuner"] = conditions.pop("sources")
        conditions["search"].setdefault("families", None)
        conditions["search"].update(
            level=2, basin_probes=False, max_refine_iters=0, runoff=True, time_limit_s=None
        )
    if version < 4:
        decision.update(fused=[], alternatives=[])
        decision["problem"]["epilogue"] = None
    if version < 5:
        decision["problem"].update(b_dtype=None, fast_accum=False, tf32=False)
    if version < 6:
        decision.update(tuning_seconds=0, built_by="")
    if version < 7:
        conditions["search"]["unsplit_dtypes"] = []
        decision.update(unfinished=False, budget=None)
    if version < 8:
        decision["problem"].update(groups=None, experts=None)
    if version < 9:
        decision["problem"].update(sum=None, joined=[])
    decision["candidate"].setdefault("split", 1)
    decision["measured"] = [{"split": 1, "phase": "ranked"} | m for m in decision["measured"]]
    decision["finalists"] = [{"noise_us": 0, "host_us": 0} | f for f in decision["finalists"]]
    assert json.loads(path.read_text()) == expected


@pytest.mark.parametrize(
    ("version", "name"),
    [(3, "523600dffd553aaaa04c0c5c028173a0"), (4, "7d66925840684d8cd95719e654b7ac32")],
)
def test_a_gemm_keeps_the_directory_that_an_earlier_format_gave_it(version, name):
    assert store.read(DATA / f"decision_format_{version}.json").key.name == name


def test_an_entry_keeps_the_file_that_format_6_gave_it():
    assert (
        store.read(DATA / "decision_format_6.json").conditions.name
        == "5646c359a04fedb31310b57e81b859d4"
    )


def test_the_samples_of_earlier_formats_say_what_they_did():
    first, second = (store.read(DATA / f"decision_format_{version}.json") for version in (1, 2))
    assert first.key.problem == Problem.linear(8192, 2304, 768)
    assert first.decision.candidate.kernel.startswith("cutlass_tune_cute_sm90_bf16_tn")
    assert second.conditions.search.families == ("collective",)
    assert any(measurement.split > 1 for measurement in second.decision.measured)
    fused = store.read(DATA / "decision_format_4.json")
    assert {"tanh", "mul"} <= set(fused.key.problem.epilogue.ops)
    assert {"ranked", "probe", "refinement"} <= {m.phase for m in fused.decision.measured}


def test_the_sample_of_format_7_says_what_it_did(entry):
    assert (entry.key.problem.b_dtype, entry.key.problem.fast_accum) == ("float8_e4m3fn", True)
    assert entry.decision.tuning_seconds > 0
    assert (entry.decision.unfinished, entry.decision.budget) == (True, 12)
    assert entry.conditions.search.unsplit_dtypes == ("bfloat16",)
    assert any(finalist.host_us > 0 for finalist in entry.decision.finalists)
    assert {"ranked", "probe"} <= {m.phase for m in entry.decision.measured}


def test_a_decision_is_served_only_for_its_own_key_and_conditions(entry, cache_dir):
    key, conditions, problem = entry.key, entry.conditions, entry.key.problem
    assert store.load(cache_dir, key, conditions) == entry
    for change in (
        {"gpu": "another model"},
        {"sms": 114},
        {"problem": replace(problem, dtype="float16")},
        {"problem": replace(problem, b=Operand((0, 2 * problem.n, 1)))},
        {"problem": replace(problem, epilogue=None)},
        {"problem": replace(problem, epilogue=replace(problem.epilogue, followed_by="sum"))},
        {"problem": replace(problem, fast_accum=False)},
        {"problem": replace(problem, b_dtype=None)},
        {"problem": replace(problem, tf32=True)},
    ):
        assert store.load(cache_dir, replace(key, **change), conditions) is None
    for change in (
        {"search": replace(conditions.search, cap=1)},
        {"search": replace(conditions.search, swizzles=(4,))},
        {"search": replace(conditions.search, families=("collective",))},
        {"search": replace(conditions.search, runoff=False)},
        {"search": replace(conditions.search, time_limit_s=1.0)},
        *({name: "other"} for name in ("kernels", "tuner", "toolchain", "torch", "rivals")),
    ):
        assert store.load(cache_dir, key, replace(conditions, **change)) is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:200],
        lambda text: "",
        lambda text: "[]",
        lambda text: text.replace(f'"format": {store.FORMAT}', '"format": 99'),
        lambda text: text.replace('"swizzle": 2', '"swizzle": 0'),
        lambda text: text.replace('"finalists"', '"other"'),
        lambda text: text.replace('"batch": 1', '"batch": 2'),
        lambda text: text.replace('"split": 1', '"split": "1; evil"'),
        lambda text: text.replace('"time_us": ', '"time_us": -'),
        lambda text: re.sub(r'"spaced_time_us": [\d.]+', '"spaced_time_us": "soon"', text),
        lambda text: text.replace('"family": "cute"', '"family": ["cute"]'),
        lambda text: text.replace('"choice": "', '"choice": "another '),
        lambda text: "[" * 100_000,
    ],
)
def test_a_damaged_or_later_entry_is_a_miss(entry, cache_dir, damage):
    (path,) = cache_dir.glob("decisions/*/*")
    path.write_text(damage(path.read_text()))
    assert store.load(cache_dir, entry.key, entry.conditions) is None
    assert store.entries(cache_dir, entry.key) == []
