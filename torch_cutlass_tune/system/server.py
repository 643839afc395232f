"""Starts a script that forks a process for each socket that it is handed."""

from __future__ import annotations

import array
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path


class ForkServer:
    """The script gets our ``sys.path`` as JSON, then ``arguments``. Its input is ``control``."""

    def __init__(
        self,
        script: Path,
        arguments: Sequence[str],
        timeout_s: float,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        path = json.dumps([str(entry) for entry in sys.path])
        with contextlib.ExitStack() as files:
            self._log = files.enter_context(tempfile.TemporaryFile())
            self.control, theirs = socket.socketpair()
            files.enter_context(self.control)
            self.control.settimeout(timeout_s)
            with theirs:
                theirs.setblocking(True)  # whatever socket.setdefaulttimeout was given
                self.process = subprocess.Popen(
                    [sys.executable, "-P", str(script), path, *arguments],
                    env=environment,
                    stdin=theirs.fileno(),
                    stdout=self._log,
                    stderr=self._log,
                    start_new_session=True,  # Ctrl-C is for the user's process to handle
                )
            self.files = files.pop_all()

    def serve(self, connection: socket.socket) -> None:
        """Hands it one end of a socket pair. Raises ``ConnectionError`` if it has ended."""
        connection.setblocking(True)
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [connection.fileno()])
        self.control.sendmsg([b"+"], [rights], socket.MSG_NOSIGNAL)

    def last_output(self, size: int) -> str:
        """Up to ``size`` bytes from the end of what it and its forks have printed."""
        end = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), size, max(0, end - size)).decode(errors="replace")
