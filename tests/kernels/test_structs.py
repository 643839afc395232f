import struct
from dataclasses import replace

import pytest

from torch_cutlass_tune.build.pool import build
from torch_cutlass_tune.build.source import BuildError
from torch_cutlass_tune.config.snapshot import current_settings
from torch_cutlass_tune.kernels.cute.swapped.kernel import SwappedKernel
from torch_cutlass_tune.kernels.plan import Pointer
from torch_cutlass_tune.kernels.structs import FLOAT, INT, INT64, POINTER, TENSOR_MAP, Struct

PAIR = Struct("Pair", count=INT, data=POINTER)
OUTER = Struct("Outer", scale=FLOAT, map=TENSOR_MAP, pairs=(PAIR, 3), last=INT64)


def test_members_are_aligned_as_in_c_and_what_is_left_out_is_zero():
    packed = OUTER.pack(scale=0.5, pairs=[{"count": 7}, {"data": Pointer(2)}], last=-1)
    assert packed.scalars == struct.pack("<f188xi44xq8x", 0.5, 7, -1)
    assert packed.fields == ((216, Pointer(2)),)


@pytest.mark.nvrtc
def test_a_kernel_does_not_build_if_the_compiler_lays_its_argument_out_otherwise():
    source = SwappedKernel("bf16", "tn", 16, 64, 128, 1, 1, "swapped", 5, "_bias_none").source()
    reordered = source.text.replace("int m;\n  int n;", "int n;\n  int m;")
    with pytest.raises(BuildError, match="static assertion failed"):
        build(replace(source, text=reordered), current_settings()).result()
