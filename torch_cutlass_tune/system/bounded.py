"""Puts a time limit on a blocking call that has none of its own."""

from __future__ import annotations

import atexit
import ctypes
import signal
import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

Result = TypeVar("Result")

_LAST_CHANCE_S = 0.1


class NoAnswerError(RuntimeError):
    """The call could not start, or is still running and its result will be dropped."""


def call(function: Callable[[], Result], limit_s: float) -> Result:
    """Runs ``function`` in a thread of its own. It must release the GIL while it blocks."""
    answer: futures.Future[Result] = futures.Future()

    def run() -> None:
        try:
            answer.set_result(function())
        except BaseException as error:
            answer.set_exception(error)

    thread = threading.Thread(target=run, name="cutlass_tune bounded call", daemon=True)
    try:
        thread.start()
    except RuntimeError as refusal:
        raise NoAnswerError(f"it could not start: {refusal}") from None
    try:
        if not futures.wait([answer], limit_s).done:
            raise NoAnswerError(f"it gave no answer in {limit_s:g} s")
        return answer.result()
    finally:
        if not answer.done():  # also after Ctrl-C
            atexit.register(_freeze, thread)


def _freeze(thread: threading.Thread) -> None:
    """Keeps a thread that is still blocked at exit from waking up.

    If it returned from torch's C++ while Python shuts down, the process would abort. So it is sent
    a signal whose handler is the C library's ``pause``.
    """
    thread.join(_LAST_CHANCE_S)
    if thread.is_alive() and thread.ident is not None:
        libc = ctypes.CDLL(None)
        libc.signal(int(signal.SIGRTMAX), libc.pause)
        signal.pthread_kill(thread.ident, signal.SIGRTMAX)
