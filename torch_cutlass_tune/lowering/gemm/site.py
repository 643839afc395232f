"""One GEMM of a graph, from its contest to the choice that is lowered."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

from ...core.decision import Decision
from ...kernels.cost import RATES
from ...profiler.workload import Workload
from ...runtime.table import Table
from ...search.runoff import Rival
from ...store.recall import usable_finalists
from ...tuning import ranks
from ..contest import Contest
from ..graph_state import GraphState
from ..nodes import CutlassChoice


class Site:
    """Sites with the same problem share a ``Tuning``, but each has its own nodes and choices."""

    def __init__(
        self,
        entry: Any,
        workload: Workload,
        rivals: dict[Rival, Any],
        stock: list[Any],
        contest: Contest,
    ) -> None:
        self.input_nodes = entry.input_nodes
        self.layout = entry.layout
        self.may_time = entry.settings.search.level > 0
        self.workload = workload
        self._contest = contest
        self.outcome: Decision | None = None
        """What is lowered here. It stays ``None`` if the GEMM turns out to be unused."""
        self._operands = list(entry.gemm.nodes.values())
        self._rivals, self._stock = rivals, stock
        self._pin, self._search = entry.pin, entry.settings.search

    @functools.cached_property
    def _decision(self) -> Decision:
        alone = self._contest.decision()
        usable = functools.partial(
            usable_finalists, alone, self.workload.gpu, self._rivals, self._search
        )
        self.outcome = self._pin.applied_to(alone, usable)
        return self.outcome

    @functools.cached_property
    def _choices(self) -> dict[str, Any]:
        choices = {rival.name: choice for rival, choice in self._rivals.items()}
        if (candidate := self._decision.candidate) is not None:
            table = Table.static(self.workload.problem, candidate, self._decision.built_by)
            choice = CutlassChoice(
                candidate.kernel, table, self._operands, self.layout, self._stock
            )
            choices[str(candidate)] = choice
        return choices

    def winner(self) -> Any | None:
        """Holds the contest if it is still due. ``None`` if it could not be held."""
        name = self._decision.choice
        return None if name is None else self._choices[name]

    def final_times_ms(self) -> dict[Any, float]:
        return {
            self._choices[finalist.name]: finalist.time_us / 1000
            for finalist in self._decision.finalists
            if finalist.name in self._choices
        }

    def worth_fusing_into(self) -> list[Any]:
        """The finalists that are behind the winner by less than a fusion is sure to save.

        That is a launch, and the round trip through memory of what L2 cannot keep of the output.
        """
        decision, problem = self._decision, self.workload.problem
        winner = next(f for f in decision.finalists if f.name == decision.choice)
        if not self.may_time or ranks.is_in_job():  # Inductor's timer must not undo what was agreed
            return [self.winner()]
        out_bytes = problem.batch * problem.m * problem.n * self.layout.dtype.itemsize
        beyond_l2 = max(0, out_bytes - self.workload.gpu.l2_bytes // 2)
        limit_us = winner.spaced_time_us + 2 * beyond_l2 * RATES.dram_byte / 1000
        return [
            self._choices[finalist.name]
            for finalist in decision.finalists
            if finalist.name in self._choices
            and (finalist is winner or finalist.time_us <= limit_us)
        ]

    def note_fusion(self, choice: Any) -> None:
        """Inductor has fused neighbouring work into ``choice``, a Triton template."""
        decision = self._decision
        if choice is not self.winner():
            GraphState.current().is_for_ranks = False
            self.outcome = replace(
                decision,
                winner="triton",
                candidate=None,
                choice=next(name for name, known in self._choices.items() if known is choice),
                reason="Inductor measured Triton as faster with neighbouring work fused into it; "
                f"the GEMM alone went to {decision.winner}: {decision.reason}",
            )
