"""Which of a problem's candidates this machine can build, or why there are none."""

from __future__ import annotations

from .. import store
from ..build import pool
from ..build.source import BuildError, RejectedError
from ..core.decision import Candidate
from ..core.problem import Gpu, Problem
from ..core.settings import Settings
from ..kernels import source_of
from ..search import generator
from ..search.plan import SearchPlan, effective
from ..store import recall
from ..system import journal


def plan_for(
    problem: Problem, gpu: Gpu, settings: Settings, obstacles: dict[str, BuildError | None]
) -> SearchPlan | str:
    """The plan of the search, or why the problem cannot be tuned here under these settings.

    A graph's plans share ``obstacles``, so that each kernel is looked up once.
    """
    search = settings.search
    looks_up = search.level == 0 and settings.use_store
    if looks_up and store.entries(settings.cache_dir, recall.key_of(problem, gpu)):
        # A wider search than these settings describe may have covered it.
        return SearchPlan(problem, effective(search, gpu), (), {})
    if reason := generator.gpu_refusal(gpu, search):
        journal.warn_once(f"GEMMs take the stock path, because {reason}")
        return reason
    if reason := generator.refusal(problem, gpu, search):
        return reason
    if search.cap == 0 and search.level > 0 and settings.on_miss != "error":
        return "cutlass_max_profiling_configs is 0"

    missing: dict[str, str] = {}
    rejections: list[str] = []

    def can_build(candidate: Candidate) -> bool:
        if candidate.kernel not in obstacles:
            obstacles[candidate.kernel] = pool.obstacle(source_of(candidate, problem), settings)
        obstacle = obstacles[candidate.kernel]
        if isinstance(obstacle, RejectedError):
            rejections.append(str(obstacle).partition("\n")[0])
        elif obstacle is not None:
            missing[candidate.family] = str(obstacle)
        return obstacle is None

    plan = SearchPlan.make(problem, gpu, search, can_build)
    if settings.on_miss == "error" and (missing or rejections):
        # Nothing will be built, and a miss must not pass for a GEMM that is not covered.
        return plan
    if not plan.ranked and missing.keys() == {f.name for f in generator.families(gpu, search)}:
        reason = "; ".join(missing.values())
        journal.warn_once(f"GEMMs take the stock path, because {reason}")
        return reason
    for family, reason in missing.items():
        if not any(candidate.family == family for candidate in plan.ranked):
            journal.warn_once(f"no {family} kernels can be built, because {reason}")
    if plan.ranked:
        return plan
    if missing:
        return "; ".join(missing.values())
    if rejections:
        reason = f"every kernel was rejected; first, {rejections[0]}"
        journal.warn_once(f"GEMMs take the stock path, because {reason}")
        return reason
    return "the allowlist and denylist regexes leave no kernel for this problem"
