"""What a survey lets run in the user's process."""

import contextlib
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.helpers import H100
from tests.lowering.stand_in import StandIn
from torch_cutlass_tune.build import pool
from torch_cutlass_tune.config.snapshot import current_settings
from torch_cutlass_tune.core.decision import Failure
from torch_cutlass_tune.core.problem import Problem
from torch_cutlass_tune.core.settings import Search
from torch_cutlass_tune.profiler import stage, survey
from torch_cutlass_tune.profiler.workload import Workload
from torch_cutlass_tune.search import generator
from torch_cutlass_tune.system.deadline import Deadline

PROBLEM = Problem.linear(512, 512, 512)
FIRST, OTHER = generator.rank(PROBLEM, H100, Search())[:2]
SIBLING = replace(FIRST, swizzle=8)


@pytest.fixture
def timed(monkeypatch):
    """What one more survey of the same range makes of its candidates. `FIRST` always crashes."""
    StandIn(monkeypatch)
    bench = SimpleNamespace(screen=lambda candidates: dict.fromkeys(candidates, 5.0))
    monkeypatch.setattr(survey, "in_this_process", lambda *_: contextlib.nullcontext(bench))
    monkeypatch.setattr(stage, "set_up", lambda *_: None)
    monkeypatch.setattr(stage, "vet", lambda c, _: Failure("", "crash", "") if c == FIRST else None)
    workload, checked = Workload(PROBLEM, H100, torch.device("cpu"), []), {}

    def timed(*candidates, limit_s=None):
        deadline = Deadline.starting_now(limit_s, None)
        screen = survey.SurveyScreen(workload, current_settings(), deadline, lambda: None, checked)
        return {c: getattr(x, "kind", x) for c, x in screen.time(candidates).items()}

    return timed


@pytest.mark.parametrize("order", [(FIRST, SIBLING), (SIBLING, FIRST)])
def test_another_tile_order_does_not_vouch_for_one_that_has_crashed(timed, order):
    assert timed(*order) == {FIRST: "crash", SIBLING: 5.0}
    assert timed(FIRST) == {FIRST: "crash"}


def test_a_late_build_does_not_keep_checked_kernels_from_being_timed(timed, monkeypatch):
    assert timed(SIBLING) == {SIBLING: 5.0}
    monkeypatch.setattr(pool, "build", lambda *_: Future())
    assert timed(SIBLING, OTHER, limit_s=0.05) == {SIBLING: 5.0}
