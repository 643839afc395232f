"""Imports torch once, and forks a worker whenever it is asked to. It never touches the GPU itself.

Run as a script, so that the user's ``__main__`` is not loaded. Forking makes a restart cost a CUDA
context instead of an import of torch, and lets a worker end whenever its memory is wanted.

On the control socket, one byte with a descriptor asks for a worker that serves that descriptor.
One byte alone asks for its end, and is answered by its exit status once it is gone.

A worker is asked to end with SIGTERM. It finishes its call, waits for the GPU and exits. Only one
that takes too long is killed: under CUDA MPS, killing a process whose kernels are still running can
hang the card's other clients.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import json
import os
import pickle
import select
import signal
import socket
import sys
import time
import types
from pathlib import Path
from typing import NoReturn

_PR_SET_PDEATHSIG = 1
_GRACE_S = 5  # a healthy call seldom takes more than a second or two
_KILL_S = 20


def _import_stage() -> None:
    """From this copy of the package, less its ``__init__``, which imports Inductor for seconds."""
    root = Path(__file__).parent.parent
    package = sys.modules[root.name] = types.ModuleType(root.name)
    package.__path__ = [str(root)]
    importlib.import_module(f"{root.name}.profiler.stage")


def _work(descriptor: int) -> NoReturn:
    """Answers each call with whether it returned, and its value or the text of its error."""
    status = 1
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        connection = socket.socket(fileno=descriptor)
        # This interrupts no call: the worker notices when it next reads or writes.
        signal.signal(signal.SIGTERM, lambda *_: connection.shutdown(socket.SHUT_RDWR))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        calls = connection.makefile("rb")
        connection.sendall(pickle.dumps((True, None)))
        while True:
            function, arguments = pickle.load(calls)
            try:
                reply = True, function(*arguments)
            except Exception as error:
                reply = False, f"{type(error).__name__}: {error}"
            connection.sendall(pickle.dumps(reply))
    except (EOFError, ConnectionError):
        status = 0
    finally:
        with contextlib.suppress(BaseException):  # after a fault, every call to CUDA raises
            _wait_for_gpu()
        os._exit(status)


def _wait_for_gpu() -> None:
    import torch  # only now is the path set up

    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _fork_worker(control: socket.socket, descriptor: int) -> int:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # until the worker has its handler
    if (worker := os.fork()) == 0:
        control.close()
        _work(descriptor)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    os.close(descriptor)
    return worker


def _end(worker: int) -> int:
    """Returns its exit status. SIGKILL also ends a kernel that never would."""
    for request, patience_s in ((signal.SIGTERM, _GRACE_S), (signal.SIGKILL, _KILL_S)):
        os.kill(worker, request)
        give_up = time.monotonic() + patience_s
        while time.monotonic() < give_up:
            has_ended, status = os.waitpid(worker, os.WNOHANG)
            if has_ended:
                return os.waitstatus_to_exitcode(status)
            time.sleep(0.001)
    return -signal.SIGKILL  # it is stuck in the driver, and dies when that returns


def _serve(control: socket.socket, parent: int) -> None:
    # A scheduler ends a job by sending SIGTERM to all its processes.
    signal.signal(signal.SIGTERM, lambda *_: control.shutdown(socket.SHUT_RD))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, there is no exit status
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
            if descriptors:
                worker = _fork_worker(control, descriptors[0])
            else:
                control.sendall(status.to_bytes(2, signed=True))
    finally:
        if worker:
            _end(worker)


if __name__ == "__main__":
    sys.path[:] = json.loads(sys.argv[1])
    parent = int(sys.argv[2])
    _import_stage()
    _serve(socket.socket(fileno=sys.stdin.fileno()), parent)
    os._exit(0)
