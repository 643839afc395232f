"""A kernel's shared library, through the C interface in interface.cuh."""

from __future__ import annotations

import ctypes
import functools
import tempfile
from ctypes import byref, c_float, c_int, c_int64, c_uint, c_void_p

from ...build.source import BuildError
from .. import driver
from ..family import LaunchError


class LibraryCall(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("a", "b", "bias", "out", "workspace")),
        *((f"{role}_strides", c_int64 * 3) for role in ("a", "b", "bias", "out")),
        *((name, c_float) for name in ("alpha", "beta")),
        *((name, c_int) for name in ("batch", "m", "n", "k", "swizzle", "along_n", "split", "sms")),
    )


class LibraryPlan(ctypes.Structure):
    _fields_ = (
        *((name, c_uint * 3) for name in ("grid", "cluster")),
        *((name, c_int) for name in ("threads", "shared_bytes")),
        *((name, c_int64) for name in ("params_bytes", "workspace_bytes")),
    )


class Library:
    """Its methods need the device's context to be current."""

    def __init__(self, code: bytes) -> None:
        # From a copy of the checked bytes, so that it does not matter what becomes of the cache.
        try:
            with tempfile.NamedTemporaryFile(prefix="cutlass_tune_", suffix=".so") as file:
                file.write(code)
                file.flush()
                self._exports = ctypes.CDLL(file.name)
        except OSError as error:
            raise BuildError(
                f"a kernel's library cannot be loaded; set TMPDIR to a directory that has space "
                f"and allows execution ({error})"
            ) from error

    def function(self) -> int:
        """The kernel's handle in the current context."""
        function = c_void_p()
        _check("loading the kernel", self._exports.cutlass_tune_function(byref(function)))
        return function.value or 0

    def plan(self, call: LibraryCall) -> LibraryPlan:
        plan = LibraryPlan()
        self._exports.cutlass_tune_plan(byref(call), byref(plan))
        return plan

    def params(self, call: LibraryCall, plan: LibraryPlan) -> ctypes.Array[ctypes.c_char]:
        params = driver.new_params(plan.params_bytes)
        self._exports.cutlass_tune_params(byref(call), params)
        return params

    def clear_workspace(self, call: LibraryCall, stream: int) -> None:
        status = self._exports.cutlass_tune_clear_workspace(byref(call), c_void_p(stream))
        _check("clearing the workspace", status)


@functools.cache
def load(code: bytes) -> Library:
    """It is never unloaded: a captured graph may launch its kernel at any time."""
    return Library(code)


def _check(action: str, status: int) -> None:
    if status != 0:
        raise LaunchError(f"{action} failed with CUDA runtime error {status}")
