"""The source of a kernel's library: one include and one instantiation."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from ...build.source import Source


def library_source(
    name: str, arch: str, header: str, template: str, arguments: Iterable[object], prelude: str = ""
) -> Source:
    text = f"""\
{prelude}#include "{header}"

using namespace cutlass_tune;
using Gemm = {template}<{", ".join(map(str, arguments))}>;

CUTLASS_TUNE_LIBRARY({name}, Gemm)
"""
    return Source(name, text, arch, Path(__file__).with_name("csrc"), "nvcc")


def element_type(element: str) -> str:
    return {"bf16": "cutlass::bfloat16_t", "f16": "cutlass::half_t"}[element]


def layout_type(row_major: bool) -> str:
    return f"cutlass::layout::{'RowMajor' if row_major else 'ColumnMajor'}"
