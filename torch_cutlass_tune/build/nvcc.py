"""Compiles a source with nvcc into a shared library, and rejects kernels that would be slow."""

from __future__ import annotations

import atexit
import contextlib
import os
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from .nvcc_toolchain import Nvcc
from .source import Binary, BuildError, RejectedError, Source

OPTIONS = (
    "--std=c++17",
    "-O1",  # for the host's code; the device's is always optimised fully
    "-DNDEBUG",
    "--expt-relaxed-constexpr",
    "--shared",
    "--cudart=static",
    "--compiler-options=-fPIC,-fvisibility=hidden",
    "--linker-options=--strip-all,--gc-sections",
    "--ptxas-options=-v",
)

JOB_BYTES = 4 * 2**30
"""A Hopper kernel's build peaks at a little over 3 GiB."""

_TIMEOUT_S = 1800

# A complaint about the source, as against one about the machine, which may pass.
_DIAGNOSTIC = re.compile(r"^.*(?:[\d)]: error\b|^ptxas.*\berror\b|Unsupported gpu arch).*", re.M)
_SHORTAGE = re.compile(r"out of memory|exhausted|Cannot allocate|No space left|Killed|signal", re.I)

_running: set[subprocess.Popen[str]] = set()


def compile_source(source: Source, nvcc: Nvcc) -> Binary:
    start = time.perf_counter()
    try:
        with tempfile.TemporaryDirectory(prefix="cutlass_tune_") as scratch:
            Path(scratch, "kernel.cu").write_text(source.text)
            status, log = _run(_command(source, nvcc), scratch)
            if status != 0:
                raise _failure(source, status, log)
            code = Path(scratch, "kernel.so").read_bytes()
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(f"nvcc did not finish: {error}") from error

    binary = Binary.from_report(code, log, time.perf_counter() - start)
    if binary.spill_bytes:
        raise RejectedError(f"{source.symbol} spills {binary.spill_bytes} bytes of registers")
    if binary.serialised:
        raise RejectedError(f"the assembler serialised the wgmma instructions of {source.symbol}")
    return binary


def _command(source: Source, nvcc: Nvcc) -> list[str]:
    return [
        str(nvcc.path),
        *OPTIONS,
        f"--compiler-bindir={nvcc.host_compiler}",
        f"--generate-code=arch={source.arch.replace('sm', 'compute')},code={source.arch}",
        *(f"-I{path}" for path in (source.include_dir, *nvcc.include_dirs)),
        f"-L{nvcc.path.parent.parent / 'lib'}",  # where pip's packages keep the runtime
        *("kernel.cu", "-o", "kernel.so"),
    ]


def _run(command: list[str], scratch: str) -> tuple[int, str]:
    # In a process group of its own, so that the compilers under it can be stopped with it.
    with subprocess.Popen(
        command,
        cwd=scratch,
        env={**os.environ, "TMPDIR": scratch, "LC_ALL": "C"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        process_group=0,
    ) as process:
        _running.add(process)
        try:
            log, _ = process.communicate(timeout=_TIMEOUT_S)
        finally:
            _running.discard(process)
            _stop(process)
    return process.returncode, log


def _failure(source: Source, status: int, log: str) -> BuildError:
    complaint = _DIAGNOSTIC.search(log)
    if complaint and status > 0 and not _SHORTAGE.search(log):
        return RejectedError(f"nvcc rejected {source.symbol}: {log[complaint.start() :][:2000]}")
    return BuildError(f"nvcc ended with status {status}: {' '.join(log[-1000:].split())}")


def _stop(process: subprocess.Popen[str]) -> None:
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@atexit.register
def _stop_all() -> None:
    for process in list(_running):
        _stop(process)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)
