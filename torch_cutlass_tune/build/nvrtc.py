"""Compiles a source with NVRTC in a child process, and reads the assembler's report."""

from __future__ import annotations

import base64
import json
import subprocess
import sys
import time
from pathlib import Path

from .source import Binary, BuildError, Source
from .toolchain import Toolchain

OPTIONS = (
    "--std=c++17",
    "-default-device",
    "-DNDEBUG",
    "--ptxas-options=-v",
    # Halves a build and changes no code: NVRTC is slow to expand the macros of CCCL's type lists.
    "-D_CCCL_META_UNROLL_LIMIT=4",
)

_WORKER = Path(__file__).with_name("nvrtc_worker.py")
_TIMEOUT_S = 300


def compile_source(source: Source, toolchain: Toolchain) -> Binary:
    options = [*OPTIONS, f"--gpu-architecture={source.arch}"]
    options += [f"-I{path}" for path in (source.include_dir, *toolchain.include_dirs)]
    if toolchain.nvrtc >= (12, 9):
        options.append("--no-cache")  # its own cache would start the driver in every process
    request = {
        "path": [str(entry) for entry in sys.path],
        "libraries": [str(path) for path in toolchain.libraries],
        "name": source.symbol,
        "text": source.text,
        "options": options,
    }
    start = time.perf_counter()
    try:
        worker = subprocess.run(
            [sys.executable, "-P", str(_WORKER)],
            input=json.dumps(request),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_S,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(f"the compile process did not finish: {error}") from error
    if worker.returncode != 0:
        raise BuildError(
            f"the compile process ended with status {worker.returncode}: {worker.stderr[-1000:]}"
        )

    try:
        reply = json.loads(worker.stdout.rpartition("\n")[2])
    except ValueError as error:
        raise BuildError(f"the compile process's reply cannot be read: {error}") from error
    log = reply["log"]
    if reply["cubin"] is None:
        raise BuildError(f"NVRTC rejected {source.symbol}: {log[:2000]}")
    return Binary.from_report(base64.b64decode(reply["cubin"]), log, time.perf_counter() - start)
