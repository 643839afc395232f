"""The source of a kernel's library: one include and one instantiation."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from ...build.source import Source

_TEXT = """\
{prelude}#include "{header}"

using namespace cutlass_tune;
using Gemm = {template}<{arguments}>;

CUTLASS_TUNE_LIBRARY({name}, Gemm)
"""


def library_source(
    name: str,
    arch: str,
    header: str,
    template: str,
    arguments: Iterable[object],
    prelude: str = "",
) -> Source:
    text = _TEXT.format(
        prelude=prelude,
        header=header,
        template=template,
        arguments=", ".join(map(str, arguments)),
        name=name,
    )
    return Source(name, text, arch, Path(__file__).with_name("csrc"), "nvcc")


def element_type(element: str) -> str:
    return {"bf16": "cutlass::bfloat16_t", "f16": "cutlass::half_t"}[element]


def layout_type(row_major: bool) -> str:
    return f"cutlass::layout::{'RowMajor' if row_major else 'ColumnMajor'}"
