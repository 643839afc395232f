"""Precompiles the headers that some kernels share, and forks a process to compile each kernel.

Parsing CUTLASS's headers is two thirds of a build. NVRTC can reuse a precompiled header only in the
process that made it, or in a fork of that.

Run as a script, so that neither torch (seconds to import) nor the user's ``__main__`` is loaded.
On the control socket, one byte with a descriptor asks for a build. The descriptor then carries one
request and its reply.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import pickle
import select
import signal
import socket
import sys
import tempfile
import traceback
from typing import NoReturn

_PR_SET_PDEATHSIG = 1


def compile_cubin(name: str, text: str, options: list[str]) -> tuple[bytes | None, str]:
    """The cubin, unless the source was rejected, and the log."""
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(text.encode(), f"{name}.cu".encode(), 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    raw_log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, raw_log)
    log = raw_log.rstrip(b"\0").decode(errors="replace")
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        return None, log
    cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, cubin)
    return bytes(cubin), log


def _precompile(preamble: str, options: list[str]) -> list[str]:
    """The option that uses the result, if there is one. Its file has no name, so none is left."""
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory() as directory:
        path = os.path.join(directory, "preamble.pch")
        creating = [*options, f"--create-pch={path}"]
        if compile_cubin("preamble", f"{preamble}namespace {{}}", creating)[0]:
            return [f"--use-pch=/proc/self/fd/{os.open(path, os.O_RDONLY)}"]
    return []


def _build(descriptor: int, options: list[str], limit_s: int) -> NoReturn:
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(limit_s)
        with socket.socket(fileno=descriptor) as connection, connection.makefile("rb") as request:
            name, text = pickle.load(request)
            connection.sendall(pickle.dumps(compile_cubin(name, text, options)))
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def _serve(control: socket.socket, options: list[str], idle_s: float, limit_s: int) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that builds leave no zombies
    is_retiring = False
    while True:
        if not select.select([control], [], [], idle_s)[0]:
            control.shutdown(socket.SHUT_RD)  # a later request fails, and starts another server
            is_retiring = True
        _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        if not descriptors:
            break
        if os.fork() == 0:
            control.close()
            _build(descriptors[0], options, limit_s)
        os.close(descriptors[0])
    if is_retiring:  # or else the parent has ended, and its builds end with this process
        with contextlib.suppress(ChildProcessError):
            os.wait()  # returns only when all have ended, since SIGCHLD is ignored


if __name__ == "__main__":
    sys.path[:], setup = map(json.loads, sys.argv[1:])
    for library in setup["libraries"]:
        ctypes.CDLL(library)  # cuda-bindings takes the NVRTC that is already loaded
    options = setup["options"]
    options += _precompile(setup["preamble"], options) if setup["preamble"] else []
    _serve(socket.socket(fileno=sys.stdin.fileno()), options, setup["idle_s"], setup["limit_s"])
    os._exit(0)
