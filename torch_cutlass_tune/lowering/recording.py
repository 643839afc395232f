"""Notes a graph's contests for a record, while ``cutlass_tune_record_file`` is set."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch._inductor import config
from torch._inductor.virtualized import V
from torch.fx import Node

from ..core.problem import Problem
from ..store import record
from ..system import devices
from ..system.documents import FileError
from ..system.journal import warn_once
from .backends import is_max_autotune
from .caches import compile_settings
from .gemm import describe
from .symbols import Values


def item_of(problem: Problem, **contest: Any) -> record.Item:
    """With the settings that decide its key and its rivals."""
    backends = config.max_autotune_gemm_backends
    contest["unsplit_dtypes"] = compile_settings().search.unsplit_dtypes
    return record.Item(problem, backends, is_max_autotune(), devices.reserved_sms(), **contest)


def item_of_gemm(gemm: describe.LoweredGemm, bucket: Values | None = None) -> record.Item:
    contest = {"call": gemm.call, "operands": gemm.layouts(bucket), "is_bucket": bucket is not None}
    is_addmm = gemm.call.op == "addmm" and bucket is None
    first = getattr(V.graph.current_node, "args", ())[:1] if is_addmm else ()
    is_vector = any(
        isinstance(x, Node) and getattr(x.meta.get("val"), "ndim", 0) == 1 for x in first
    )
    return item_of(gemm.problem(bucket), bias_is_vector=is_vector, **contest)


def write(path: Path, items: list[record.Item]) -> None:
    try:
        record.add(path, items)
    except FileError as error:
        warn_once(f"GEMMs are neither tuned nor recorded: {error}")
    else:
        warn_once(f"GEMMs are recorded in {path}, and not tuned: give it to `cutlass-tune tune`")
