"""Compiles a source with NVRTC in a child process, and reads the assembler's report."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import pickle
import re
import socket
import threading
import time
from pathlib import Path

from ..system.server import ForkServer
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

_SERVER = Path(__file__).with_name("nvrtc_server.py")
_TIMEOUT_S = 300
_IDLE_S = 60
_PREAMBLE = re.compile(r"(?:#.*\n)*")


class _Server(ForkServer):
    """It ends when it has been idle, or when this process does."""

    def __init__(self, setup: str) -> None:
        super().__init__(_SERVER, [setup], _TIMEOUT_S)
        self.watcher = threading.Thread(None, self.process.wait, "cutlass_tune_nvrtc", daemon=True)
        self.watcher.start()

    def last_words(self) -> str:
        with contextlib.suppress(ValueError, OSError):  # another thread may have closed its log
            return self.last_output(1000)
        return ""


_lock = threading.Lock()
_servers: dict[str, _Server] = {}


def warm_up(source: Source, toolchain: Toolchain) -> None:
    """Starts precompiling the headers that ``source`` begins with, and does not wait."""
    with _lock, contextlib.suppress(OSError):  # a build meets it again, and reports it
        _running_server(_setup(source, toolchain))


def compile_source(source: Source, toolchain: Toolchain) -> Binary:
    start, server = time.perf_counter(), None
    try:
        connection, theirs = socket.socketpair()
        with connection, connection.makefile("rb") as reply:
            with theirs:
                server = _hand_over(theirs, _setup(source, toolchain))
            connection.settimeout(_TIMEOUT_S)
            connection.sendall(pickle.dumps((source.symbol, source.text)), socket.MSG_NOSIGNAL)
            cubin, log = pickle.load(reply)
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        cause = (server and server.last_words().strip()) or repr(error)
        raise BuildError(f"the compile process did not finish: {cause}") from error
    if cubin is None:
        raise BuildError(f"NVRTC rejected {source.symbol}: {log[:2000]}")
    return Binary.from_report(cubin, log, time.perf_counter() - start)


def stop_all() -> None:
    """Ends the servers and their builds, without waiting for that."""
    with _lock:
        while _servers:
            _servers.popitem()[1].files.close()


def _setup(source: Source, toolchain: Toolchain) -> str:
    """Sources share a server if this is the same."""
    options = [*OPTIONS, f"--gpu-architecture={source.arch}"]
    options += [f"-I{path}" for path in (source.include_dir, *toolchain.include_dirs)]
    if toolchain.nvrtc >= (12, 9):
        options.append("--no-cache")  # its own cache would start the driver in every process
    preamble = _PREAMBLE.match(source.text) if toolchain.nvrtc >= (12, 8) else None
    return json.dumps(
        {
            "libraries": [str(path) for path in toolchain.libraries],
            "options": options,
            "preamble": preamble and preamble[0],
            "idle_s": _IDLE_S,
            "limit_s": _TIMEOUT_S,
        }
    )


def _hand_over(connection: socket.socket, setup: str) -> _Server:
    with _lock:
        try:
            _running_server(setup).serve(connection)
        except ConnectionError:  # it was just ending
            _servers.pop(setup).files.close()
            _running_server(setup).serve(connection)
        return _servers[setup]


def _running_server(setup: str) -> _Server:
    for ended in [key for key, server in _servers.items() if not server.watcher.is_alive()]:
        _servers.pop(ended).files.close()
    if setup not in _servers:
        _servers[setup] = _Server(setup)
    return _servers[setup]


def _forget_parent() -> None:
    """A forked child must not keep its parent's servers alive."""
    global _lock
    _lock = threading.Lock()
    stop_all()


atexit.register(stop_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
