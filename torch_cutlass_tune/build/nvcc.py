"""Compiles a source with nvcc into a shared library, and rejects kernels that would be slow."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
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

# A complaint about a line of the source. One from the linker, or from a header that refuses the
# host compiler, is about the machine, which may be mended without a change of any version.
_DIAGNOSTIC = re.compile(r"^(?:.*(?:\(\d+\)|:\d+:\d+): error\b(?!: #error)|ptxas.*\berror\b)", re.M)
_SHORTAGE = re.compile(
    r"out of memory|exhausted|Cannot allocate|No space|quota|File too large|File size limit"
    r"|Killed|signal",
    re.I,
)

# Runs its arguments. If its input closes first, as when this process ends in whatever way, it
# stops every compiler in its process group and removes their files.
_SUPERVISOR = """
exec 3<&0
(trap '' TERM; read -r _ <&3; kill 0; command -p rm -rf "$TMPDIR") &
"$@" </dev/null 3<&-
status=$?
{ kill -KILL $!; wait $!; } 2>/dev/null
exit $status
"""

_running: set[subprocess.Popen[bytes]] = set()


def stop_all() -> None:
    for process in _running.copy():
        if process.stdin is not None:
            process.stdin.close()


def compile_source(source: Source, nvcc: Nvcc) -> Binary:
    start = time.perf_counter()
    try:
        with _scratch_directory() as scratch:
            (scratch / "kernel.cu").write_text(source.text)
            # Its real parent may hold the runtime headers of torch's CUDA, which would hide nvcc's.
            (scratch / "cccl").symlink_to(nvcc.headers.cccl)
            status, log = _run(_command(source, nvcc), scratch)
            if status != 0:
                raise _failure(source, status, log)
            code = (scratch / "kernel.so").read_bytes()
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
        *(f"-I{path}" for path in (source.include_dir, nvcc.headers.cutlass, "cccl", ".")),
        f"-L{nvcc.path.parent.parent / 'lib'}",  # where pip's packages keep the runtime
        *("kernel.cu", "-o", "kernel.so"),
    ]


@contextlib.contextmanager
def _scratch_directory() -> Iterator[Path]:
    # A TemporaryDirectory would be removed at exit, under a compiler that might then be blamed.
    path = Path(tempfile.mkdtemp(prefix="cutlass_tune_")).absolute()
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def _run(command: list[str], scratch: Path) -> tuple[int, str]:
    with (
        (scratch / "log").open("w+", errors="replace") as log,
        subprocess.Popen(
            ["/bin/sh", "-c", _SUPERVISOR, "cutlass_tune", *command],
            cwd=scratch,
            env={**os.environ, "TMPDIR": str(scratch), "LC_ALL": "C"},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            process_group=0,
        ) as process,
    ):
        _running.add(process)
        try:
            status = process.wait(_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # a stopped supervisor would never end
            raise
        finally:
            _running.discard(process)
        log.seek(0)
        return status, log.read()


def _failure(source: Source, status: int, log: str) -> BuildError:
    complaint = _DIAGNOSTIC.search(log)
    if complaint and not _SHORTAGE.search(log):
        return RejectedError(f"nvcc rejected {source.symbol}: {log[complaint.start() :][:2000]}")
    if re.search(r"unsupported (GNU|clang) version", log):
        return BuildError(
            "nvcc does not support this host compiler: name an older one in NVCC_CCBIN"
        )
    lines = [line for line in log.splitlines() if not line.startswith(("ptxas info", " "))]
    return BuildError(f"nvcc ended with status {status}: {' '.join(lines)[-1000:]}")
