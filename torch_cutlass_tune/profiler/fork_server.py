"""Imports torch once, and forks a worker whenever it is asked to. It never touches the GPU itself.

Run as a script, so that the user's ``__main__`` is not loaded. Forking makes a restart cost a CUDA
context instead of an import of torch, and lets a worker end whenever its memory is wanted.

On the control socket, one byte with a descriptor asks for a worker that serves that descriptor.
One byte alone asks for its end, and is answered by its exit status once it is gone.
"""

from __future__ import annotations

import ctypes
import importlib
import json
import os
import pickle
import select
import signal
import socket
import sys
import types
from pathlib import Path
from typing import NoReturn

_PR_SET_PDEATHSIG = 1


def _import_stage() -> None:
    """From this copy of the package, less its ``__init__``, which imports Inductor for seconds."""
    root = Path(__file__).parent.parent
    package = sys.modules[root.name] = types.ModuleType(root.name)
    package.__path__ = [str(root)]
    importlib.import_module(f"{root.name}.profiler.stage")


def _work(descriptor: int) -> NoReturn:
    """Answers each call with whether it returned, and its value or the text of its error."""
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        connection = socket.socket(fileno=descriptor)
        calls = connection.makefile("rb")
        connection.sendall(pickle.dumps((True, None)))
        while True:
            function, arguments = pickle.load(calls)
            try:
                reply = True, function(*arguments)
            except Exception as error:
                reply = False, f"{type(error).__name__}: {error}"
            connection.sendall(pickle.dumps(reply))
    finally:
        os._exit(1)


def _end(worker: int) -> int:
    os.kill(worker, signal.SIGKILL)  # also ends a kernel that never would
    return os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])


def _serve(control: socket.socket, parent: int) -> None:
    worker = 0
    try:
        # A process that the parent forked may hold the socket open after the parent's death.
        while os.getppid() == parent:
            if not select.select([control], [], [], 1)[0]:
                continue
            request, descriptors, _, _ = socket.recv_fds(control, 1, 1)
            if not request:
                return
            status, worker = _end(worker) if worker else 0, 0
            if not descriptors:
                control.sendall(status.to_bytes(2, signed=True))
                continue
            if (worker := os.fork()) == 0:
                control.close()
                _work(descriptors[0])
            os.close(descriptors[0])
    finally:
        if worker:
            _end(worker)


if __name__ == "__main__":
    parent = int(sys.argv[1])
    sys.path[:] = json.loads(sys.argv[2])
    _import_stage()
    _serve(socket.socket(fileno=sys.stdin.fileno()), parent)
    os._exit(0)
