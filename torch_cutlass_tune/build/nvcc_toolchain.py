"""Finds an nvcc that fits the driver, and the host compiler that it needs.

The variables read here are CUDA's own and describe the machine, so they are not among the settings.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .packages import Headers, cutlass_headers, directory_in
from .source import BuildError

_OLDEST = (12, 0)
_OLDEST_FOR_ARCH = {"sm_100a": (12, 8)}
_USUAL_TOOLKIT = Path("/usr/local/cuda")


@dataclass(frozen=True)
class Nvcc:
    path: Path
    release: tuple[int, int]
    host_compiler: str
    headers: Headers
    version: str
    """Names everything outside this package that shapes a binary."""


@functools.cache
def driver_release() -> tuple[int, int] | None:
    """The newest CUDA release that the driver knows, if there is a driver. Does not start it."""
    number = ctypes.c_int(0)
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    return (number.value // 1000, number.value % 1000 // 10) if number.value else None


def fits_driver(cuda_major: int) -> bool:
    """Machine code runs on any driver of its major release or a later one."""
    driver = driver_release()
    return driver is None or cuda_major <= driver[0]


@functools.cache
def find_nvcc(arch: str | None = None) -> Nvcc | str:
    """The first nvcc that can build for ``arch`` and this driver, or the trouble and its remedy."""
    oldest = _OLDEST_FOR_ARCH.get(arch or "", _OLDEST)
    faults = []
    for path in dict.fromkeys(_places()):
        found = re.search(r"\bV((\d+)\.(\d+)\S*)", _version_text(path))
        if found is None:
            faults.append(f"{path} does not run as nvcc")
            continue
        release = int(found[2]), int(found[3])
        if release < oldest:
            faults.append(f"{path} is CUDA {found[1]}, which is too old")
        elif not fits_driver(release[0]):
            faults.append(f"{path} is CUDA {found[1]}, which is too new for the driver")
        else:
            return _completed(path, release, found[1])

    driver = driver_release()
    newest = f"{driver[0]}.x" if driver else "the driver's major release"
    return (
        f"{'; '.join(faults) or 'nvcc was not found'}: install a CUDA toolkit from "
        f"{oldest[0]}.{oldest[1]} to {newest}, and put its nvcc on PATH or name it in CUDACXX"
    )


def _places() -> Iterator[Path]:
    if named := os.environ.get("CUDACXX"):
        yield Path(shutil.which(named) or named).absolute()
        return
    roots = [Path(root) for name in ("CUDA_HOME", "CUDA_PATH") if (root := os.environ.get(name))]
    paths = [root / "bin" / "nvcc" for root in roots]
    if on_path := shutil.which("nvcc"):
        paths.append(Path(on_path))
    with contextlib.suppress(BuildError):
        paths.append(directory_in("nvidia-cuda-nvcc", "nvcc")[0] / "nvcc")
    paths.append(_USUAL_TOOLKIT / "bin" / "nvcc")
    yield from (path.absolute() for path in paths if path.is_file())


def _completed(path: Path, release: tuple[int, int], full_release: str) -> Nvcc | str:
    host = os.environ.get("NVCC_CCBIN") or "g++"
    host = os.path.join(host, "g++") if os.path.isdir(host) else host
    host_version = _version_text(host).partition("\n")[0]
    if not host_version:
        return f"nvcc's host compiler, {host}, does not run: install g++, or name one in NVCC_CCBIN"
    try:
        headers = cutlass_headers()
    except BuildError as error:
        return str(error)
    flags = (os.environ.get(f"NVCC_{end}_FLAGS") for end in ("PREPEND", "APPEND"))
    parts = (f"nvcc {full_release}", host_version, headers.version, *flags)
    return Nvcc(path, release, host, headers, ", ".join(filter(None, parts)))


@functools.cache
def _version_text(program: Path | str) -> str:
    try:
        return subprocess.run(
            [program, "--version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=30,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
