"""Freezes the configuration of this moment into a ``Settings``."""

from __future__ import annotations

from typing import Any

from ..build import machine
from ..core.settings import Search, Settings
from ..system import switches
from ..system.files import absolute
from . import in_tree, job, presets, schema
from .entries import inductor


def is_enabled() -> bool:
    return bool(_value(schema.ENABLED))


def tunes_always() -> bool:
    return bool(_value(schema.ALWAYS))


def current_settings() -> Settings:
    """Raises ``ValueError`` for a value that got past the checks, such as an edited list."""
    presets.check_environment()
    in_tree.warn_of_ignored_keys()
    families, record_file = _value(schema.FAMILY_NAMES), _value(schema.RECORD_FILE)
    return Settings(
        Search(
            cap=in_tree.effective(schema.CAP),
            swizzles=tuple(sorted(set(in_tree.effective(schema.SWIZZLE_VALUES)))),
            allow_regex=in_tree.regex(in_tree.ALLOW_REGEX),
            deny_regex=in_tree.regex(in_tree.DENY_REGEX),
            families=families and tuple(sorted(set(families))),
            level=_value(schema.LEVEL),
            basin_probes=bool(_value(schema.BASIN_PROBES)),
            max_refine_iters=_value(schema.MAX_REFINE_ITERS),
            runoff=bool(_value(schema.RUNOFF)),
            time_limit_s=_value(schema.TIME_LIMIT),
            unsplit_dtypes=switches.unsplit_dtypes(),
        ),
        cache_dir=absolute(_value(schema.CACHE_DIR)),
        build_jobs=_value(schema.BUILD_JOBS) or max(1, inductor.compile_threads or machine.cores()),
        use_store=bool(inductor.autotune_local_cache and not inductor.force_disable_caches),
        on_miss=_value(schema.ON_MISS),
        stock_fallback=bool(_value(schema.STOCK_FALLBACK)),
        total_time_limit_s=_value(schema.TOTAL_TIME_LIMIT),
        fuse_epilogues=_value(schema.FUSE_EPILOGUES),
        buckets=tuple(sorted(set(_value(schema.BUCKETS)))),
        uses_graphs=bool(inductor.triton.cudagraphs),
        record_file=record_file and absolute(record_file),
        shares_host=job.shares_host(),
    )


def _value(name: str) -> Any:
    return schema.SETTINGS[name].check(getattr(inductor, name))
