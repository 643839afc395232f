"""Compiles one kernel: a JSON request on standard input, a JSON reply on standard output.

Run as a script, so that neither torch (seconds to import) nor the user's ``__main__`` is loaded.
"""

from __future__ import annotations

import base64
import ctypes
import json
import os
import signal
import sys
from typing import Any

_PR_SET_PDEATHSIG = 1


def compile_cubin(name: str, text: str, options: list[str]) -> dict[str, Any]:
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(text.encode(), f"{name}.cu".encode(), 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    reply: dict[str, Any] = {"log": log.rstrip(b"\0").decode(errors="replace"), "cubin": None}
    if status == nvrtc.nvrtcResult.NVRTC_SUCCESS:
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        reply["cubin"] = base64.b64encode(cubin).decode()
    return reply


if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # end if the parent is killed
    request = json.load(sys.stdin)
    sys.path[:] = request["path"]
    for library in request["libraries"]:
        ctypes.CDLL(library)  # cuda-bindings takes the NVRTC that is already loaded
    reply = compile_cubin(request["name"], request["text"], request["options"])
    print(flush=True)  # ends a line that a site hook may have begun
    # Under PYTHONUNBUFFERED, sys.stdout drops the rest of a write that a suspension cuts short.
    with open(sys.stdout.fileno(), "w", closefd=False) as buffered:
        buffered.write(json.dumps(reply))
    os._exit(0)  # or an exit handler of a site hook could print after the reply
