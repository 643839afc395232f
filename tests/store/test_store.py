import json
from dataclasses import replace

import pytest

from tests.helpers import ROOT
from torch_cutlass_tune import store
from torch_cutlass_tune.problem import Operand, Problem
from torch_cutlass_tune.settings import Search

SAMPLE = ROOT / "tests" / "data" / "decision_format_1.json"


@pytest.fixture
def entry(cache_dir):
    entry = store.read(SAMPLE)
    store.save(cache_dir, entry)
    return entry


def test_the_sample_of_format_1_opens_whole(entry, cache_dir):
    assert entry.key.problem == Problem.linear(8192, 2304, 768)
    assert entry.decision.candidate.kernel.startswith("cutlass_tune_cute_sm90_bf16_tn")
    (path,) = cache_dir.glob("decisions/*/*")
    assert json.loads(path.read_text()) == json.loads(SAMPLE.read_text())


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
        {"search": Search(cap=1)},
        {"search": Search(swizzles=(4,))},
        *({name: "other"} for name in ("sources", "toolchain", "torch", "rivals")),
    ):
        assert store.load(cache_dir, key, replace(conditions, **change)) is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:200],
        lambda text: "",
        lambda text: "[]",
        lambda text: text.replace('"format": 1', '"format": 99'),
        lambda text: text.replace('"swizzle": 2', '"swizzle": 0'),
        lambda text: text.replace('"finalists"', '"other"'),
        lambda text: text.replace('"m": 8192', '"m": 16'),
    ],
)
def test_a_damaged_or_later_entry_is_a_miss(entry, cache_dir, damage):
    (path,) = cache_dir.glob("decisions/*/*")
    path.write_text(damage(path.read_text()))
    assert store.load(cache_dir, entry.key, entry.conditions) is None
