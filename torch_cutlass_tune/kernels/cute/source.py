"""What the sources of all cute kernels have in common."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...build.source import Source
from ..elements import ELEMENTS
from ..structs import Struct
from ..tiling import Tiling
from .combined import Combination

ARCH = "sm_90a"
SHARED_LIMIT = 227 * 1024
BARRIER_BYTES = 1024

_TEXT = """\
{prelude}#include "common/base.cuh"

namespace cutlass_tune {{
{params}
}}

{includes}

using namespace cutlass_tune;
{declarations}

extern "C" __global__ __launch_bounds__({bounds}) void {name}(
    const __grid_constant__ {argument} params) {{
  {call}
}}
"""

_FORM = """\
namespace form{number} {{
{declarations}
CUTLASS_DEVICE void run(const Params& p) {{ {function}(p); }}
}}"""


class Body(NamedTuple):
    """``declarations`` give the type ``C``, and all else that ``function`` names."""

    declarations: str
    function: str


def main_loop(kernel: Tiling, combination: Combination | None) -> str:
    """The C++ class of the kernel's main loop."""
    if combination and combination.is_scaled:
        return "ScalingLoop<C>"
    if ELEMENTS[kernel.element].widens:
        return "WideningLoop<C>"
    return "PromotingLoop<C>" if ELEMENTS[kernel.element].promotes else "PipelinedLoop<C>"


def leading_arguments(kernel: Tiling, *, swapped: bool = False) -> list[object]:
    """Those with which both Config and SwappedConfig begin."""
    elements, order = ELEMENTS[kernel.element], -1 if swapped else 1
    majors = [f"gmma::Major::{'K' if k else 'MN'}" for k in (kernel.a_k_major, kernel.b_k_major)]
    shape = f"64x{kernel.tile_m if swapped else kernel.tile_n}x{32 // elements.size}"
    inputs = "".join(elements.short_names[::order]).upper()
    if elements.widens:
        wide = elements.short_names[0].upper()
        atom = f"F32{wide}{wide}_RS<gmma::Major::K, {majors[0]}>"
    elif elements.size == 2:
        atom = f"F32{inputs}_SS<{', '.join(majors[::order])}>"
    else:
        atom = f"S32{inputs}_SS_TN" if elements.a == "int8" else f"F32{inputs}_SS_TN<>"
    scales = ", BlockScales<{}, {}>".format(*elements.blocks) if elements.blocks else ""
    math = f"Multiplies<gmma::MMA_{shape}_{atom}, {elements.size}{scales}>"
    return [math, *majors, kernel.tile_m, kernel.tile_n, kernel.tile_k]


def source(
    kernel: Tiling,
    name: str,
    params: Struct,
    headers: list[str],
    bodies: Sequence[Body],
    bounds: str,
    combination: Combination | None,
) -> Source:
    """It has one body, or one for each part of a joined problem."""
    extended = "#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED\n"
    if ELEMENTS[kernel.element].blocks:
        headers = ["common/block_scales.cuh", *headers]
    argument, (declarations, function) = params, bodies[0]
    call = f"{function}(params);"
    if combination and combination.parts > 1:
        argument = Struct("Join", parts=(params, combination.parts))
        declarations, call = _joined(bodies)
    text = _TEXT.format(
        prelude=extended if kernel.needs_extended_atoms else "",
        params=argument.declaration(),
        argument=argument.name,
        includes="\n".join(f'#include "{header}"' for header in headers),
        declarations=declarations,
        bounds=bounds,
        name=name,
        call=call,
    )
    return Source(name, text, ARCH, Path(__file__).with_name("csrc"))


def _joined(bodies: Sequence[Body]) -> tuple[str, str]:
    """The declarations, and the statements that run a block's own part."""
    distinct = list(dict.fromkeys(bodies))
    forms = (_FORM.format(number=number, **x._asdict()) for number, x in enumerate(distinct))
    lines = ["const int part = own_part(params.parts);"]
    for number, body in enumerate(distinct[1:], 1):
        is_own = " || ".join(f"part == {place}" for place, x in enumerate(bodies) if x == body)
        lines.append(f"if ({is_own}) return form{number}::run(params.parts[part]);")
    return "\n".join(forms), "\n  ".join([*lines, "form0::run(params.parts[part]);"])
