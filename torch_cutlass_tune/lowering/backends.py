"""What ``max_autotune_gemm_backends`` means while we are enabled."""

from __future__ import annotations

from typing import Any

from torch._inductor import config
from torch._inductor.select_algorithm import ExternKernelCaller

from ..core.decision import Backend

DEFAULT_LIST = "ATEN,TRITON,CPP"
"""PyTorch's own, which the environment may have replaced."""

UNTUNED = {"max_autotune_gemm": False, "cutlass_tune_enabled": False}
"""The settings under which a graph of our own making has its GEMMs on ATen."""


def is_listed(backend: str) -> bool:
    return backend in _names()


def is_default_list() -> bool:
    return _names() == set(DEFAULT_LIST.split(","))


def _names() -> set[str]:
    return {name.strip() for name in config.max_autotune_gemm_backends.upper().split(",")}


def is_max_autotune() -> bool:
    return bool(config.max_autotune or config.max_autotune_gemm)


def wants_aten() -> bool:
    """Outside max-autotune Inductor ignores the list, unless the list names us."""
    return is_listed("ATEN") or not (is_max_autotune() or is_listed("CUTLASS"))


def backend_of(stock_choice: Any) -> Backend:
    return "aten" if isinstance(stock_choice, ExternKernelCaller) else "triton"


def listed(stock_choices: list[Any]) -> list[Any]:
    """The stock choices that were asked for: ATen's may be there only in reserve."""
    if is_listed("ATEN") or not is_listed("CUTLASS"):
        return stock_choices
    return [choice for choice in stock_choices if backend_of(choice) != "aten"]
