import json
from dataclasses import replace

import pytest

from tests.helpers import ROOT
from torch_cutlass_tune import store
from torch_cutlass_tune.problem import Operand, Problem

SAMPLE = ROOT / "tests" / "data" / "decision_format_2.json"


@pytest.fixture
def entry(cache_dir):
    entry = store.read(SAMPLE)
    store.save(cache_dir, entry)
    return entry


def test_the_sample_of_the_current_format_opens_whole(entry, cache_dir):
    assert entry.conditions.search.families == ("collective",)
    assert any(measurement.split > 1 for measurement in entry.decision.measured)
    (path,) = cache_dir.glob("decisions/*/*")
    assert json.loads(path.read_text()) == json.loads(SAMPLE.read_text())


def test_the_sample_of_format_1_opens_whole(cache_dir):
    sample = SAMPLE.with_name("decision_format_1.json")
    entry = store.read(sample)
    assert entry.key.problem == Problem.linear(8192, 2304, 768)
    assert entry.decision.candidate.kernel.startswith("cutlass_tune_cute_sm90_bf16_tn")

    store.save(cache_dir, entry)
    (path,) = cache_dir.glob("decisions/*/*")
    expected = json.loads(sample.read_text()) | {"format": 2}
    expected["conditions"]["search"]["families"] = None
    for candidate in (expected["decision"]["candidate"], *expected["decision"]["measured"]):
        candidate["split"] = 1
    assert json.loads(path.read_text()) == expected


def test_a_decision_is_served_only_for_its_own_key_and_conditions(entry, cache_dir):
    key, conditions, problem = entry.key, entry.conditions, entry.key.problem
    assert store.load(cache_dir, key, conditions) == replace(entry.decision, source="stored")
    for change in (
        {"gpu": "another model"},
        {"sms": 114},
        {"problem": replace(problem, dtype="float16")},
        {"problem": replace(problem, b=Operand((0, problem.n, 1)))},
    ):
        assert store.load(cache_dir, replace(key, **change), conditions) is None
    for change in (
        {"search": replace(conditions.search, cap=1)},
        {"search": replace(conditions.search, swizzles=(4,))},
        {"search": replace(conditions.search, families=None)},
        *({name: "other"} for name in ("sources", "toolchain", "torch", "rivals")),
    ):
        assert store.load(cache_dir, key, replace(conditions, **change)) is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:200],
        lambda text: "",
        lambda text: "[]",
        lambda text: text.replace('"format": 2', '"format": 99'),
        lambda text: text.replace('"swizzle": 2', '"swizzle": 0'),
        lambda text: text.replace('"finalists"', '"other"'),
        lambda text: text.replace('"batch": 1', '"batch": 2'),
        lambda text: text.replace('"split": 1', '"split": "1; evil"'),
    ],
)
def test_a_damaged_or_later_entry_is_a_miss(entry, cache_dir, damage):
    (path,) = cache_dir.glob("decisions/*/*")
    path.write_text(damage(path.read_text()))
    assert store.load(cache_dir, entry.key, entry.conditions) is None
