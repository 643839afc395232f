"""The process in which candidates first run, as the compiling process sees it.

A fault on the GPU ruins a CUDA context for good, so it must not be the user's. The processes are
started with ``subprocess``, which unlike ``multiprocessing`` works in a daemonic process too.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Literal, TypeVar

from ..system.server import ForkServer

Result = TypeVar("Result")

_SERVER = Path(__file__).with_name("fork_server.py")
_IDLE_S = 60
_EXIT_S = 30  # more than the server allows a worker to end in
_LEAST_TRANSFER_S = 1

_NOT_INHERITED = (
    # Graph captures need torch's own caching allocator, which is the default.
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_HIP_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "PYTORCH_NO_HIP_MEMORY_CACHING",
    # The reference must be computed in float32, without a search of its own, and must not raise.
    "NVIDIA_TF32_OVERRIDE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "PYTORCH_TUNABLEOP_ENABLED",
    "PYTHONWARNINGS",
    "TORCH_CUDA_SANITIZER",
)


class WorkerError(RuntimeError):
    def __init__(self, kind: Literal["crash", "timeout"], message: str) -> None:
        super().__init__(message)
        self.kind = kind


class _Server(ForkServer):
    def __init__(self) -> None:
        environment = {k: v for k, v in os.environ.items() if k not in _NOT_INHERITED}
        super().__init__(_SERVER, [str(os.getpid())], _EXIT_S, environment)

    def last_words(self) -> str:
        return self.last_output(300).strip().rpartition("\n")[2]

    def end(self, patience_s: float) -> None:
        """Gives it that long to end its worker and itself. After Ctrl-C here, it still does."""
        with self.files, contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                self.control.shutdown(socket.SHUT_WR)  # closing would not do: a fork may hold it
                self.process.wait(patience_s)
            if self.process.poll() is None:
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait(_EXIT_S)


def _limit_transfer(connection: socket.socket, end: float) -> None:
    """A worker may stop at any point: before it has read a call, or halfway through a reply."""
    connection.settimeout(max(_LEAST_TRANSFER_S, end - time.monotonic()))


def _send(connection: socket.socket, call: object, end: float) -> None:
    _limit_transfer(connection, end)
    # Without the flag, a dead worker would kill a process that does not ignore SIGPIPE.
    connection.sendall(pickle.dumps(call), socket.MSG_NOSIGNAL)


def _receive(connection: socket.socket, end: float) -> tuple[bool, Any]:
    if not wait([connection], max(0, end - time.monotonic())):
        raise TimeoutError
    _limit_transfer(connection, end)
    with connection.makefile("rb") as replies:  # no second reply is ever waiting, to be lost
        reply: tuple[bool, Any] = pickle.load(replies)
    return reply


class Worker:
    """Starts on demand. After a ``WorkerError`` the next call finds a new process."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._server: _Server | None = None
        self._connection: socket.socket | None = None
        self._is_ready = False
        self._idle: threading.Timer | None = None

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Calls belong in this block. The processes end when it fails, or is long over."""
        with self._lock:
            if self._idle is not None:
                self._idle.cancel()
            try:
                yield
            except BaseException:
                self.shut_down()
                raise
            self._idle = threading.Timer(_IDLE_S, self._shut_down_if_idle)
            self._idle.daemon = True
            self._idle.start()

    def warm_up(self) -> None:
        """Starts the import of torch, without waiting and without taking any GPU memory."""
        with self.in_use(), contextlib.suppress(OSError):  # a call meets it again, and reports it
            self._running_server()

    def call(self, function: Callable[..., Result], *arguments: Any, timeout_s: float) -> Result:
        end = time.monotonic() + timeout_s
        try:
            connection = self._connect()
            if not self._is_ready:
                self._is_ready, _ = _receive(connection, end)
            _send(connection, (function, arguments), end)
            has_returned, value = _receive(connection, end)
        except TimeoutError:
            what = "it did not finish" if self._is_ready else "the worker did not start"
            self.stop()  # this spares a server that is still importing, which is worth keeping
            raise WorkerError("timeout", f"{what} in {timeout_s:.0f} s") from None
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            raise WorkerError("crash", self._post_mortem(error)) from None
        if not has_returned:
            self.stop()
            raise WorkerError("crash", value.partition("\n")[0][:300])
        result: Result = value
        return result

    def stop(self) -> int | None:
        """Ends the worker, which frees all its GPU memory. Returns its exit status, if known.

        A call that is still running is given a few seconds to finish.
        """
        with self._lock:
            if self._server is None or self._connection is None or not self._is_ready:
                return None  # one that has had no call holds nothing
            status = b""
            with contextlib.suppress(OSError):
                self._server.control.sendall(b"-", socket.MSG_NOSIGNAL)
                status = self._server.control.recv(2, socket.MSG_WAITALL)
            self._disconnect()
            if not status:
                self.shut_down()
            return int.from_bytes(status, signed=True) if status else None

    def shut_down(self) -> None:
        may_use_gpu = self._is_ready
        self._disconnect()
        if self._server is not None:
            server, self._server = self._server, None
            server.end(_EXIT_S if may_use_gpu else 0)

    def _shut_down_if_idle(self) -> None:
        with self._lock:
            if self._idle is threading.current_thread():
                self.shut_down()

    def _running_server(self) -> _Server:
        if self._server is not None and self._server.process.poll() is not None:
            self.shut_down()
        self._server = self._server or _Server()
        return self._server

    def _connect(self) -> socket.socket:
        server = self._running_server()
        if self._connection is None:
            self._connection, theirs = socket.socketpair()
            with theirs:
                server.serve(theirs)
        return self._connection

    def _disconnect(self) -> None:
        connection, self._connection, self._is_ready = self._connection, None, False
        if connection is not None:
            connection.close()

    def _post_mortem(self, error: Exception) -> str:
        if self._is_ready:
            return f"the worker ended with status {self.stop()}"
        words = self._server.last_words() if self._server else ""
        self.shut_down()
        return f"the worker could not start: {words or repr(error)}"

    def _forget_parent(self) -> None:
        """A forked child must neither use nor end its parent's processes."""
        self._disconnect()
        if self._server is not None:
            self._server.files.close()
        self._lock, self._server, self._idle = threading.RLock(), None, None


shared = Worker()
"""This process's one worker."""

atexit.register(shared.shut_down)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=shared._forget_parent)
