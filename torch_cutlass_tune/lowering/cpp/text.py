"""Launch plans and binaries as C++, for launcher.h."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from ...build.source import Source
from ...kernels.plan import Geometry, LaunchPlan, Pointer, TensorMap
from .cases import Case

LAUNCHER = Path(__file__).with_name("launcher.h").read_text("utf-8")

# The wrapper's code may itself stand in a string of Python's, so no quote is left as it is.
_ESCAPES = [
    chr(x) if re.fullmatch(r"[\w .]", chr(x), re.ASCII) else f"\\{x:03o}" for x in range(256)
]


def in_namespace(lines: Iterable[str]) -> list[str]:
    return ["namespace { namespace cutlass_tune {", *lines, "}}"]


def kernels(source: Source, code: bytes, plan: LaunchPlan) -> Iterator[str]:
    """The binary, and an array of the plan's kernels under the source's symbol."""
    name, capability = source.symbol, source.arch.removeprefix("sm_").rstrip("a")
    yield f"alignas(64) const char {name}_cubin[] = {_string(code)};"
    each = (f'{{"{symbol}", {name}_cubin, {capability}}}' for symbol, _ in plan.kernels)
    yield f"const Kernel {name}[] = {{{', '.join(each)}}};"


def function(name: str, cases: Iterable[Case]) -> Iterator[str]:
    """It launches a kernel if one of the cases holds, and says whether it did."""
    yield f"bool {name}(Tensors tensors, Sizes sizes) {{"
    yield "  [[maybe_unused]] const int64_t* s = sizes.begin();"
    for trace, _, plan in cases:
        arguments = plan.arguments
        yield f"  if ({' && '.join(trace.assumed) or 'true'}) {{"
        start = "tensors", _string(arguments.scalars), plan.workspace_bytes
        yield f"    Launch launch({', '.join(map(str, start))});"
        for at, kind, formula in arguments.formulas:
            yield f"    launch.set<{kind}>({at}, {formula});"
        for at, field in arguments.fields:
            kind = "pointer" if isinstance(field, Pointer) else "map"
            yield f"    launch.set_{kind}({at}, {_braced(field)});"
        kernel = plan.kernels[0][0]
        runs = (f"launch.run({kernel}[{i}], {_braced(x)})" for i, (_, x) in enumerate(plan.kernels))
        yield f"    return {' && '.join(runs)};"
        yield "  }"
    yield "  return false;"
    yield "}"


def _braced(value: Any) -> str:
    if isinstance(value, Pointer | TensorMap | Geometry):
        value = tuple(getattr(value, field.name) for field in fields(value))
    if isinstance(value, tuple):
        return f"{{{', '.join(map(_braced, value))}}}"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _string(content: bytes) -> str:
    return f'"{"".join(map(_ESCAPES.__getitem__, content))}"'
