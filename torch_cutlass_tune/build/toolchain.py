"""Finds NVRTC and the headers that it needs, preferring pip's packages to a CUDA toolkit."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path

from .packages import cutlass_headers, directory_in
from .source import BuildError

_REMEDY = (
    "install a CUDA build of torch, or this package with the extra that fits the driver: "
    "'.[cu13]' or '.[cu12]'"
)


@dataclass(frozen=True)
class Toolchain:
    nvrtc: tuple[int, int]
    include_dirs: tuple[Path, ...]
    version: str
    """Names everything outside this package that shapes a binary."""
    libraries: tuple[Path, ...] = ()
    """This NVRTC's files. Where two are installed, a process without torch may find the other."""


@functools.cache
def find_toolchain() -> Toolchain | str:
    """The toolchain, or what is missing and how to get it."""
    try:
        major, minor = _nvrtc_version()
        suffix = "-cu12" if major == 12 else ""
        headers = cutlass_headers()
        runtime, runtime_version = _runtime_headers(f"nvidia-cuda-runtime{suffix}")
    except BuildError as error:
        return str(error)
    cccl_dirs = (headers.cccl,) if major == 12 else (headers.cccl, headers.cccl.parent)
    return Toolchain(
        (major, minor),
        (headers.cutlass, *cccl_dirs, runtime),
        f"nvrtc {major}.{minor}, {headers.version}, {runtime_version}",
        _nvrtc_libraries(major, minor),
    )


def _nvrtc_version() -> tuple[int, int]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise BuildError(f"NVRTC cannot be loaded ({type(error).__name__}): {_REMEDY}") from error
    if major < 12:
        raise BuildError(f"NVRTC {major}.{minor} is older than 12.0: {_REMEDY}")
    return major, minor


def _nvrtc_libraries(major: int, minor: int) -> tuple[Path, ...]:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    loaded = load_nvidia_dynamic_lib("nvrtc").abs_path
    if loaded is None:
        return ()
    # Some releases of NVRTC do not find the builtins that lie beside them.
    return (*Path(loaded).parent.glob(f"libnvrtc-builtins.so.{major}.{minor}"), Path(loaded))


def _runtime_headers(package: str) -> tuple[Path, str]:
    try:
        return directory_in(package, "cuda_bf16.h")
    except BuildError:
        # A torch from conda, from source or in NVIDIA's containers uses a toolkit's runtime.
        from cuda.pathfinder import find_nvidia_header_directory

        directory = find_nvidia_header_directory("cudart")
    if directory is None:
        raise BuildError(f"the CUDA runtime's headers are missing: {_REMEDY}")
    return Path(directory), "the toolkit's runtime"
