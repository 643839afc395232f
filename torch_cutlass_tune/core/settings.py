"""The frozen view of the configuration that the layers below ``config`` are handed."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from .levels import DEFAULT_LEVEL, LEVELS

OnMiss = Literal["tune", "fallback", "error"]
Fuse = bool | Literal["always"]


@dataclass(frozen=True)
class Search:
    """The settings that decide which candidates are timed. ``None`` leaves one to the level."""

    cap: int | None = None
    swizzles: tuple[int, ...] = (2,)
    allow_regex: str | None = None
    deny_regex: str | None = None
    families: tuple[str, ...] | None = None
    level: int = DEFAULT_LEVEL
    basin_probes: bool = True
    max_refine_iters: int = 5
    runoff: bool = True
    time_limit_s: float | None = None
    unsplit_dtypes: tuple[str, ...] = ()
    """Those for which torch's own settings forbid a split of K."""

    @property
    def may_stop_short(self) -> bool:
        """Whether fewer candidates than the cap may be timed. A cap that the user set is used."""
        return self.cap is None and LEVELS[self.level].is_frugal


@dataclass(frozen=True)
class Settings:
    search: Search
    cache_dir: Path
    build_jobs: int
    use_store: bool = True
    """Whether decisions are read from and written to disk."""
    on_miss: OnMiss = "tune"
    stock_fallback: bool = True
    total_time_limit_s: float | None = None
    fuse_epilogues: Fuse = True
    buckets: tuple[int, ...] = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
    """The sizes at which a GEMM with dynamic shapes is tuned."""
    uses_graphs: bool = True
    """Whether launches are replayed from CUDA graphs, and so cost the host nothing."""
    record_file: Path | None = None
    """Where GEMMs are noted, in place of being tuned."""
    shares_host: bool = False
    """Whether other ranks compile on the same cores."""
    deterministic: bool = False
    """Whether torch forbids choices by timing. The search's level is then 0."""

    @property
    def why_not_tuning(self) -> str | None:
        """The setting that keeps a problem without a stored decision from being tuned, if any."""
        if self.record_file:
            return "cutlass_tune_record_file is set"
        if self.deterministic:
            return "nothing is timed in deterministic mode"
        if self.search.level == 0:
            return "cutlass_tune_level is 0"
        return None if self.on_miss == "tune" else f"cutlass_tune_on_miss is {self.on_miss!r}"
