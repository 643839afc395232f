"""Keeps the families without launch plans out of a C++ wrapper's contests."""

from __future__ import annotations

from dataclasses import replace

from ...core.levels import LEVELS
from ...core.problem import Gpu, Problem
from ...core.settings import Search
from ...kernels import FAMILIES
from ...search import generator

_UNPLANNED = [name for name, family in FAMILIES.items() if not family.has_plans]


def for_cpp(search: Search) -> Search:
    """Where they would not compete anyway it stays as it is, and so do its stored decisions."""
    is_named = not {*_UNPLANNED}.isdisjoint(search.families or ())
    if not (is_named or search.level == 0 or LEVELS[search.level].all_families):
        return search
    patterns = [search.deny_regex, *(f"_{name}_" for name in _UNPLANNED)]
    return replace(search, deny_regex="|".join(filter(None, patterns)))


def cpp_refusal(problem: Problem, gpu: Gpu, search: Search) -> str | None:
    """If only such a family could run the problem."""
    able = [x for x in generator.families(gpu, search) if x.refusal(problem, gpu) is None]
    if not able or any(family.has_plans for family in able):
        return None
    reason = "they are launched by host code in libraries of their own"
    return f"a C++ wrapper cannot hold {able[0].name} kernels, since {reason}"
