"""Lets a C++ wrapper run on the CPU: its launches are checked against Python's plans, and run."""

import ctypes
import re
import struct
import subprocess
from concurrent.futures import Future
from pathlib import Path

import sympy
from torch._inductor.virtualized import V

from tests.helpers import H100
from torch_cutlass_tune.build.packages import directory_in
from torch_cutlass_tune.build.source import Binary
from torch_cutlass_tune.kernels import FAMILIES
from torch_cutlass_tune.kernels.cute.persistent.fused_kernel import FINISHER
from torch_cutlass_tune.kernels.plan import WORKSPACE, Pointer
from torch_cutlass_tune.lowering.cpp import wrapper

SOURCE = Path(__file__).with_name("driver.cpp")
CUBIN = b"\x7fELF\x007\"'\\\n\xff"
_ON_LAUNCH = ctypes.CFUNCTYPE(
    None, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64), ctypes.c_void_p
)


def build(directory):
    """With a cuda.h that gives its functions other names, so that no real driver is hidden."""
    real, _ = directory_in("nvidia-cuda-runtime", "cuda.h")
    lines = [
        f'#include "{real}/cuda.h"',
        'extern "C" int aoti_torch_get_current_cuda_stream(int, void**);',
    ]
    for name in re.findall(r"^\w+ ((?:cu|aoti)\w+)\(", SOURCE.read_text(), re.MULTILINE):
        lines += [
            f'extern "C" decltype({name}) fake_{name};',
            f"#undef {name}",
            f"#define {name} fake_{name}",
        ]
    (directory / "cuda.h").write_text("\n".join(lines))
    library = directory / "driver.so"
    subprocess.run(["g++", "-shared", "-fPIC", f"-I{directory}", SOURCE, "-o", library], check=True)
    return ctypes.CDLL(library, ctypes.RTLD_GLOBAL)


class Driver:
    def __init__(self, library, stand_in, monkeypatch):
        self.major = ctypes.c_int.in_dll(library, "major")
        self.major.value = 9
        self._stand_in, self._calls, self._faults, self._shape = stand_in, [], [], ()
        self._callback = _ON_LAUNCH(self._on_launch)
        address = ctypes.cast(self._callback, ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(library, "on_launch").value = address
        (built := Future()).set_result(Binary(CUBIN, 0, 0, False, 0))
        monkeypatch.setattr(wrapper, "binary_of", lambda *_: built)
        call = wrapper.Writer.call

        def note(writer, table, device, tensors, sizes, fallback):
            shapes = (getattr(x, "shape", ()) for x in V.graph.graph_inputs.values())
            shape = next((x for x in shapes if any(sympy.S(y).free_symbols for y in x)), ())
            self._calls.append((table, sizes, shape))
            call(writer, table, device, tensors, sizes, fallback)

        monkeypatch.setattr(wrapper.Writer, "call", note)

    def run(self, model, x, *others):
        """Any symbols are sizes of ``x``."""
        self._shape = x.shape
        result = model(x, *others)
        assert not self._faults
        return result

    def _on_launch(self, symbol, geometry, argument):
        try:
            self._launch(symbol.decode(), geometry[:4], argument)
        except Exception as error:  # ctypes would only print it
            self._faults.append(error)

    def _launch(self, symbol, geometry, argument):
        for table, sizes, shape in self._calls:
            values = dict(zip(shape, self._shape, strict=False))
            found = table.look_up([int(sympy.S(size).subs(values)) for size in sizes], H100)
            if not found or symbol not in (found[0].candidate.kernel, FINISHER):
                continue
            candidate, problem = found[0].candidate, found[1]
            plan = FAMILIES["cute"].plan(candidate, problem, H100.sms, H100.sms, table.is_steady)
            given = ctypes.string_at(argument, len(plan.arguments.scalars))
            if not (own := dict(plan.kernels).get(symbol)):
                continue
            wanted = [own.grid[0], own.cluster[0], own.threads, own.shared_bytes]
            if geometry == wanted and (addresses := _addresses(plan.arguments, given)):
                launch = self._stand_in.load(candidate, problem).bind(*addresses)
                return launch(0) if symbol == plan.kernels[-1][0] else None
        raise AssertionError(f"no plan has this launch of {symbol}")


def _addresses(arguments, given):
    """Of the tensors, if these bytes are those arguments."""
    wanted, addresses = bytearray(arguments.scalars), {}
    for at, field in arguments.fields:
        pointer = field if isinstance(field, Pointer) else field.start
        start = struct.unpack_from("<Q", given, at)[0] - pointer.offset
        words = [addresses.setdefault(pointer.tensor, start) + pointer.offset]
        if pointer is not field:
            size = field.element_bytes
            kind = 11 if field.tf32 else size // 2
            swizzle = {32: 1, 64: 2, 128: 3}.get(field.box[0] * size * field.is_swizzled, 0)
            words += [
                *field.sizes,
                *(size * x for x in field.strides),
                *field.box,
                kind,
                swizzle,
                2,
            ]
        struct.pack_into(f"<{len(words)}Q", wanted, at, *words)
    is_equal = wanted == given and addresses.pop(WORKSPACE, True)
    return [addresses.get(place, 16) for place in range(max(addresses) + 1)] if is_equal else None
