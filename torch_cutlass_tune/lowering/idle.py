"""Tells a user who has enabled us why nothing is being tuned."""

from __future__ import annotations

from ..system.journal import warn_once
from .gemm import describe

_has_tuned = False


def note_graph() -> None:
    """For each graph that is compiled, or looked up in a cache, while we are enabled."""
    global _has_tuned
    _has_tuned |= describe.is_autotuning()
    if not _has_tuned:
        warn_once(
            "no GEMM is tuned, because graphs are compiled without max-autotune: pass "
            'mode="max-autotune" to torch.compile, or call torch_cutlass_tune.enable(always=True)'
            " or `cutlass-tune run --always`"
        )
