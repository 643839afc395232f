"""What happens to a GEMM that has no usable stored decision and may not be tuned."""

from __future__ import annotations

from .. import store
from ..core.decision import Decision
from ..core.problem import Gpu, Problem
from ..core.settings import Settings
from ..store import recall
from ..system.deadline import Deadline
from ..system.journal import warn_once
from . import recheck


class MissError(RuntimeError):
    """No decision is stored, and ``cutlass_tune_on_miss`` is ``"error"``."""


def may_search(settings: Settings) -> bool:
    """Whether these settings let a miss be tuned, and leave time for it."""
    deadline = Deadline.starting_now(settings.search.time_limit_s, settings.total_time_limit_s)
    return not settings.why_not_tuning and deadline.left_s > 0


def missed(problem: Problem, gpu: Gpu, settings: Settings, cause: str | None = None) -> Decision:
    """Warns once for each cause, or raises ``MissError``. Combined GEMMs are then tried apart."""
    cause = cause or _cause(problem, gpu, settings)
    if problem.is_combined:
        return Decision.skipped(
            problem, f"it needs a decision, but {cause}, so its GEMMs run apart"
        )
    if settings.on_miss == "error" and not settings.record_file:
        raise MissError(
            f"{problem} on {gpu.name} needs a decision that fits these settings, but {cause} "
            f"({settings.cache_dir}), and cutlass_tune_on_miss is 'error': tune it first with "
            "'tune', or set 'fallback'"
        )
    reason = f"it needs a decision, but {cause} and {settings.why_not_tuning}"
    if not settings.record_file:
        warn_once(f"a GEMM or a fusion is left untuned: {reason}. decisions() lists each one")
    return Decision.skipped(problem, reason)


def _cause(problem: Problem, gpu: Gpu, settings: Settings) -> str:
    if not settings.use_store:
        return "Inductor's settings bypass the store"
    key = recall.key_of(problem, gpu)
    if fault := store.why_unreadable(settings.cache_dir, key):
        return f"the cache cannot be read ({fault})"
    if settings.search.level == 0:
        if cause := recheck.why_unusable(problem, gpu, settings):
            return cause
    elif store.entries(settings.cache_dir, key):
        return "what is stored is from another release or search, which only level 0 serves"
    is_there = any(store.directory_of(settings.cache_dir, key).glob("*.json"))
    return "what is stored is damaged or of a later format" if is_there else "none is stored"
