"""One graph's decisions: shared among its equal GEMMs, and written into its generated code."""

from __future__ import annotations

import copy
import functools
import json
from collections.abc import Callable
from typing import Any

from torch._inductor.virtualized import V

from .. import journal, tuner
from ..deadline import spending
from ..decision import Decision
from ..entrants import entrants
from ..problem import Gpu, Problem
from ..profiler.arena import Arena
from ..record import Item
from ..search.plan import Plan
from ..settings import Settings
from ..tuner import Tuning
from . import recording
from .caches import compile_settings
from .nodes import RUNTIME, write_at_top
from .site import Site
from .templates import TemplateQueue

PROVISIONAL = "# cutlass_tune: a later compile should tune what this one could not"
NOT_FOR_RANKS = "# cutlass_tune: not for the ranks of a job, as others might not choose the same"

_ATTRIBUTE = "_cutlass_tune_ledger"


class Ledger:
    @classmethod
    def current(cls) -> Ledger:
        graph: Any = V.graph
        if not hasattr(graph, _ATTRIBUTE):
            setattr(graph, _ATTRIBUTE, cls(graph))
        ledger: Ledger = getattr(graph, _ATTRIBUTE)
        return ledger

    def __init__(self, graph: Any) -> None:
        self._plans: dict[object, Plan | str] = {}
        self._tunings: dict[object, Tuning] = {}
        self._templates = TemplateQueue()
        self._gemms: list[Site | Decision] = []
        self.is_lent = False
        self.is_for_ranks = True
        """Not if a dynamic GEMM has a bucket for the size that happened to come first."""
        settings = compile_settings()
        self.uses_graphs = settings.uses_graphs
        """Of the user's graph, also while it is lent to one that is compiled without."""
        self._record_file = settings.record_file
        self._recorded: list[Item] = []
        schedule = graph._update_scheduler

        # Only after scheduling is every winner known, and is there a module to write into.
        def schedule_then_close() -> None:
            try:
                schedule()
            finally:
                if self._tunings:
                    tuner.release()
            self._close(graph)

        graph._update_scheduler = schedule_then_close

    def plan(self, problem: Problem, gpu: Gpu, settings: Settings) -> Plan | str:
        """As ``entrants``, which a model's many equal layers need only once."""
        key = (problem, gpu, settings)
        if key not in self._plans:
            with spending():
                self._plans[key] = entrants(problem, gpu, settings)
        return self._plans[key]

    def tuning(
        self, arena: Arena, plan: Plan, settings: Settings, choices: list[Any]
    ) -> tuple[Tuning, Callable[[], object]]:
        """The problem's tuning, and the function that compiles its rivals."""
        key = (arena.problem, arena.gpu, settings, frozenset(arena.rivals))
        if key not in self._tunings:
            self._tunings[key] = Tuning(arena, plan, settings)
            if self._tunings[key].decision is None:
                self._templates.add(choices)
        return self._tunings[key], functools.partial(self._templates.compile, settings)

    def record(self, item: Callable[[], Item]) -> None:
        if self._record_file:
            self._recorded.append(item())

    def add(self, site: Site) -> None:
        self._gemms.append(site)

    def add_settled(self, decision: Decision) -> None:
        self._gemms.append(decision)

    def lend_to(self, graph: Any) -> Ledger:
        """For a graph that is only timed. It shares our tunings, and records nothing."""
        ledger = copy.copy(self)
        ledger._gemms, ledger.is_lent = [], True
        setattr(graph, _ATTRIBUTE, ledger)
        return ledger

    def decisions(self) -> list[Decision]:
        """Those that are known, each once."""
        outcomes = (gemm.outcome if isinstance(gemm, Site) else gemm for gemm in self._gemms)
        texts = {json.dumps(d.to_dict()): d for d in outcomes if d is not None}
        return list(texts.values())

    def _close(self, graph: Any) -> None:
        is_python = not (graph.cpp_wrapper or graph.fx_wrapper)
        for decision in self.decisions():
            journal.record(decision)
            if is_python:
                text = json.dumps(decision.to_dict())
                write_at_top(graph.wrapper_code, f"{RUNTIME}.restore({text!r})")
        dockets = [tuning.docket for tuning in self._tunings.values()]
        for basis in filter(None, (docket.basis for docket in dockets)):
            write_at_top(graph.wrapper_code, basis.comment)
        if not self.is_for_ranks or any(
            isinstance(g, Site) and g.was_overruled for g in self._gemms
        ):
            write_at_top(graph.wrapper_code, NOT_FOR_RANKS)
        if self._record_file and self._recorded:
            recording.write(self._record_file, self._recorded)
        if self._recorded or any(docket.provisional for docket in dockets):
            write_at_top(graph.wrapper_code, PROVISIONAL)
