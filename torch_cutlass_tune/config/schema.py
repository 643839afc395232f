"""Every setting, declared once: its default, its valid values and its environment variable."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_args

from ..core.decision import SWIZZLES
from ..core.levels import LEVELS
from ..core.settings import OnMiss, Search, Settings
from ..kernels import FAMILIES
from ..system.permissions import DEFAULT_CACHE_DIR

ENABLED = "cutlass_tune_enabled"
CACHE_DIR = "cutlass_tune_cache_dir"
CAP = "cutlass_max_profiling_configs"
SWIZZLE_VALUES = "cutlass_swizzle_values"
FAMILY_NAMES = "cutlass_tune_families"
LEVEL = "cutlass_tune_level"
BASIN_PROBES = "cutlass_tune_basin_probes"
MAX_REFINE_ITERS = "cutlass_tune_max_refine_iters"
RUNOFF = "cutlass_tune_runoff"
TIME_LIMIT = "cutlass_tune_time_limit_s"
TOTAL_TIME_LIMIT = "cutlass_tune_total_time_limit_s"
STOCK_FALLBACK = "cutlass_tune_stock_fallback"
FUSE_EPILOGUES = "cutlass_tune_fuse_epilogues"
ON_MISS = "cutlass_tune_on_miss"
ALWAYS = "cutlass_tune_always"
BUCKETS = "cutlass_tune_dynamic_buckets"
RECORD_FILE = "cutlass_tune_record_file"
BUILD_JOBS = "cutlass_tune_build_jobs"


@dataclass(frozen=True)
class Setting:
    name: str
    default: Any
    expected: str
    is_valid: Callable[[Any], bool]
    parse: Callable[[str], Any]

    @property
    def variable(self) -> str:
        return f"TORCHINDUCTOR_{self.name.upper()}"

    @property
    def text_in_environment(self) -> str:
        return os.environ.get(self.variable, "").strip()

    def read(self, text: str) -> Any:
        """The value that ``text`` spells. Other text is kept, for ``check`` to refuse."""
        try:
            return self.parse(text)
        except (ValueError, KeyError):
            return text

    def initial(self) -> Any:
        return self.read(self.text_in_environment) if self.text_in_environment else self.default

    def check(self, value: Any, name: str | None = None) -> Any:
        """Return ``value`` if it is valid. ``name`` is what the user called the setting."""
        if self.is_valid(value):
            return value
        origin = ""
        if name is None and self.text_in_environment and value == self.initial():
            origin = f" (from {self.variable})"
        raise ValueError(f"{name or self.name} must be {self.expected}; got {value!r}{origin}")


def _is_swizzle_list(value: Any) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and all(type(item) is int and item in SWIZZLES for item in value)
    )


def _is_size_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(type(x) is int and 0 < x < 2**31 for x in value)


def _is_family_list(value: Any) -> bool:
    return value is None or (
        isinstance(value, list | tuple)
        and len(value) > 0
        and all(isinstance(item, str) and item in FAMILIES for item in value)
    )


def _is_backend_list(value: Any) -> bool:
    return isinstance(value, str) and all(name.strip().isalpha() for name in value.split(","))


def _is_switch(value: Any) -> bool:
    return type(value) in (bool, int) and value in (0, 1)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and str(value).strip() != ""


def _parse_list(text: str) -> list[Any]:
    return list(json.loads(text if text.startswith("[") else f"[{text}]"))


def _parse_names(text: str) -> list[str] | None:
    """Takes ``a,b`` as well as a list in JSON or Python."""
    if text.lower() == "none":
        return None
    return [name.strip(" '\"") for name in text.strip("[]").split(",")]


def _parse_switch(text: str) -> bool:
    return {"1": True, "true": True, "0": False, "false": False}[text.lower()]


def _switch(name: str, default: bool) -> Setting:
    return Setting(name, default, "True or False, or 1 or 0", _is_switch, _parse_switch)


def _count(name: str, least: int) -> Setting:
    return Setting(
        name,
        None,
        f"None or an integer of {least} or more",
        lambda value: value is None or (type(value) is int and value >= least),
        lambda text: None if text.lower() == "none" else int(text),
    )


def _seconds(name: str) -> Setting:
    return Setting(
        name,
        None,
        "None or a number of seconds, 0 or more",
        lambda value: value is None or (type(value) in (int, float) and value >= 0),
        lambda text: None if text.lower() == "none" else float(text),
    )


SETTINGS = {
    setting.name: setting
    for setting in (
        _count(CAP, least=0),
        Setting(
            SWIZZLE_VALUES,
            [2],
            "a non-empty list of values from 1, 2, 4 and 8",
            _is_swizzle_list,
            _parse_list,
        ),
        Setting(
            FAMILY_NAMES,
            None,
            f"None or a non-empty list of names from {' and '.join(map(repr, FAMILIES))}",
            _is_family_list,
            _parse_names,
        ),
        Setting(
            LEVEL,
            Search.level,
            f"an integer from {min(LEVELS)} to {max(LEVELS)}",
            lambda value: type(value) is int and value in LEVELS,
            int,
        ),
        _switch(BASIN_PROBES, Search.basin_probes),
        Setting(
            MAX_REFINE_ITERS,
            Search.max_refine_iters,
            "an integer of 0 or more",
            lambda value: type(value) is int and value >= 0,
            int,
        ),
        _switch(RUNOFF, Search.runoff),
        _seconds(TIME_LIMIT),
        _seconds(TOTAL_TIME_LIMIT),
        _switch(STOCK_FALLBACK, True),
        Setting(
            FUSE_EPILOGUES,
            True,
            "True, False or 'always'",
            lambda value: _is_switch(value) or (isinstance(value, str) and value == "always"),
            lambda text: "always" if text.lower() == "always" else _parse_switch(text),
        ),
        Setting(
            ON_MISS,
            "tune",
            "'tune', 'fallback' or 'error'",
            lambda value: isinstance(value, str) and value in get_args(OnMiss),
            str.lower,
        ),
        Setting(
            BUCKETS,
            list(Settings.buckets),
            "a list of sizes, each from 1 to 2147483647",
            _is_size_list,
            _parse_list,
        ),
        _switch(ALWAYS, False),
        Setting(
            RECORD_FILE,
            None,
            "None or the path of a file",
            lambda value: value is None or _is_path(value),
            lambda text: None if text.lower() == "none" else text,
        ),
        _count(BUILD_JOBS, least=1),
        Setting(ENABLED, False, "True or False", lambda value: type(value) is bool, _parse_switch),
        Setting(CACHE_DIR, str(DEFAULT_CACHE_DIR), "the path of a directory", _is_path, str),
    )
}

BACKENDS = Setting(
    "max_autotune_gemm_backends",
    None,
    "a string of names with commas between them, such as 'ATEN,CUTLASS'",
    _is_backend_list,
    str,
)
"""Inductor's own, with its own default. A preset may set it too."""
