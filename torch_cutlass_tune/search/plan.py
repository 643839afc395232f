"""What a search sets out to time, before anything is built or measured."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from ..core.decision import Candidate, Phase
from ..core.levels import DEFAULT_LEVEL, LEVELS
from ..core.problem import Gpu, Problem
from ..core.settings import Search
from ..kernels import FAMILIES
from . import generator, geometry

# Of the cap, the most that goes to probes, and the part that is kept for refinement.
_PROBE_SHARE, _REFINEMENT_SHARE = 1 / 6, 1 / 4

# From which share of a graph's GEMM time a problem gets how many candidates. On the recorded
# sweeps, 12, 8, 4 and 1 come within about 0.2%, 0.5%, 1.5% and 4% of the best kernel, on average.
_BUDGETS = ((0.6, None), (0.15, 12), (0.04, 8), (0.005, 4), (0.0, 1))
# As that, for a survey: the candidates that may need a build, and the further ones that need none.
_SURVEYS = ((0.6, 4, 3), (0.15, 2, 3), (0.005, 1, 1), (0.0, 1, 0))
_SURVEY_FINALISTS = 2
_SHARED = 0.4  # multiplies the place in the ranking of a kernel that is built anyway


def effective(search: Search, gpu: Gpu) -> Search:
    """With the level's values filled in, so that equal searches compare equal."""
    level, families = LEVELS[search.level], generator.families(gpu, search)
    cap = level.budget if search.cap is None else search.cap
    limit = search.time_limit_s
    if limit is None:
        is_slow = any(family.max_builds is not None for family in families)
        limit = level.slow_time_limit_s if is_slow else level.time_limit_s
    search = replace(
        search,
        cap=cap,
        families=tuple(sorted(family.name for family in families)),
        time_limit_s=None if limit is None or limit == math.inf else float(limit),
    )
    if cap == 1:
        return replace(search, basin_probes=False, max_refine_iters=0, runoff=False)
    return search


@dataclass(frozen=True)
class SearchPlan:
    problem: Problem
    search: Search
    """As ``effective`` gives it."""
    ranked: tuple[Candidate, ...]
    """Every candidate whose kernel can be built. This order also breaks ties."""
    opening: Mapping[Candidate, Phase]
    """What is timed, in order, if nothing fails. Refinement replaces some of the last."""
    budget: int | None = None
    """The length of the opening, if ``narrowed`` has cut it."""
    is_survey: bool = False
    """Whether it is for a size that may never come, of a range that has had a search."""

    @classmethod
    def make(
        cls,
        problem: Problem,
        gpu: Gpu,
        search: Search,
        can_build: Callable[[Candidate], bool] = lambda _: True,
    ) -> SearchPlan:
        search = effective(search, gpu)
        ranked = generator.rank(problem, gpu, search)
        usable = {name for name, c in {c.kernel: c for c in ranked}.items() if can_build(c)}
        ranked = [candidate for candidate in ranked if candidate.kernel in usable]
        return cls(problem, search, tuple(ranked), _opening(ranked, search))

    @property
    def shortlist(self) -> list[Candidate]:
        """The opening, best-ranked first."""
        return [candidate for candidate in self.ranked if candidate in self.opening]

    @property
    def kept_for_refinement(self) -> int:
        if self.budget is not None:  # there it gains nothing, and each round waits for a build
            return 0
        is_useful = self.search.max_refine_iters > 0 and len(self.opening) < len(self.within_reach)
        return int(len(self.opening) * _REFINEMENT_SHARE) if is_useful else 0

    @property
    def certain(self) -> list[Candidate]:
        """The part of the opening that is timed whatever the times turn out to be."""
        certain = list(self.opening)[: len(self.opening) - self.kept_for_refinement]
        return sorted(certain, key=_builds_slowly)  # the others are timed meanwhile

    @property
    def first_builds(self) -> list[Candidate]:
        """With every slow kernel, since a second wave of those would take another minute."""
        return [*self.certain, *filter(_builds_slowly, self.opening)]

    @functools.cached_property
    def within_reach(self) -> list[Candidate]:
        """Where refinement and a warm start may lead: never to one more slow build."""
        built = {candidate.kernel for candidate in self.opening}
        return [c for c in self.ranked if c.kernel in built or not _builds_slowly(c)]

    @property
    def finalists(self) -> int:
        most = _SURVEY_FINALISTS if self.is_survey else LEVELS[self.search.level].finalists
        return most if self.budget is None else min(most, round(math.sqrt(self.budget)))

    def narrowed(self, share: float, shared: Collection[str] = ()) -> SearchPlan:
        """For a problem that takes this share of its graph's GEMM time.

        Kernels that are ``shared`` with other problems move up, since they cost no build.
        """
        budget = next(budget for least, budget in _BUDGETS if share >= least)
        if budget is None or budget >= len(self.opening):
            return self
        opening = _opening(self._preferring(shared), replace(self.search, cap=budget))
        return replace(self, opening=opening, budget=budget)

    def as_survey(self, share: float, shared: Collection[str] = ()) -> SearchPlan:
        """As ``narrowed``, but to fewer builds, and to each kernel in its best tile order."""
        new, free = next(counts for least, *counts in _SURVEYS if share >= least)
        best_orders: dict[object, Candidate] = {}
        for candidate in self._preferring(shared):
            best_orders.setdefault((candidate.kernel, candidate.split), candidate)
        first = _opening([*best_orders.values()], replace(self.search, cap=new))
        others = [c for c in best_orders.values() if c.kernel in shared and c not in first]
        order = dict.fromkeys(
            [*first, *geometry.unlike(first, others)[: max(0, free - 1)], *others]
        )
        budget = min(new + free, len(self.opening))
        opening: dict[Candidate, Phase] = dict.fromkeys([*order][:budget], "ranked")
        return replace(self, opening=opening, budget=budget, is_survey=True)

    def _preferring(self, shared: Collection[str]) -> list[Candidate]:
        places = {c: i * (_SHARED if c.kernel in shared else 1) for i, c in enumerate(self.ranked)}
        return sorted(places, key=places.__getitem__)

    def warm_started(self, precedents: Iterable[Candidate]) -> SearchPlan:
        """With the first of these that suits the problem timed early.

        The model's favourite stays first, so that a cap of 1 does not depend on the store.
        """
        if len(self.opening) < 2:
            return self
        for precedent in precedents:
            if siblings := [c for c in self.within_reach if c.kernel == precedent.kernel]:
                start = geometry.counterpart(precedent, siblings)
                if start in self.certain:
                    return self
                first, *rest = (item for item in self.opening.items() if item[0] != start)
                order: list[tuple[Candidate, Phase]] = [first, (start, "warm_start"), *rest]
                return replace(self, opening=dict(order[: len(self.opening)]))
        return self


def _builds_slowly(candidate: Candidate) -> bool:
    return FAMILIES[candidate.family].max_builds is not None


def _opening(ranked: list[Candidate], search: Search) -> dict[Candidate, Phase]:
    cap = len(ranked) if search.cap is None else search.cap
    usual = LEVELS[DEFAULT_LEVEL].budget or 1
    scale = math.inf if search.cap is None else max(1, cap / usual)
    opening: dict[Candidate, Phase] = {}
    kernels: defaultdict[str, set[str]] = defaultdict(set)

    def take(candidates: Iterable[Candidate], phase: Phase, share_of_builds: float = 1) -> None:
        for candidate in candidates:
            known, most = kernels[candidate.family], FAMILIES[candidate.family].max_builds
            has_room = most is None or len(known) < most * scale * share_of_builds
            if len(opening) < cap and (has_room or candidate.kernel in known):
                known.add(candidate.kernel)
                opening.setdefault(candidate, phase)

    take(ranked[:1], "ranked")
    if search.basin_probes and (probes := int(cap * _PROBE_SHARE)):
        fresh = (probe for probe in geometry.probes(ranked) if probe not in opening)
        take(itertools.islice(fresh, probes), "probe", share_of_builds=0.6)
    take(ranked, "ranked")
    return opening
