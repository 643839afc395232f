import contextlib
import errno
import fcntl
import math
import os
import threading
from concurrent.futures import Future
from unittest.mock import Mock

import pytest

from torch_cutlass_tune.system import locks

NO_FLOCK = pytest.mark.parametrize("code", ["ENOSYS", "ENOLCK", "EOPNOTSUPP", "EINVAL"])


def refuse_flock(monkeypatch, code):
    number = getattr(errno, code)
    monkeypatch.setattr(fcntl, "flock", Mock(side_effect=OSError(number, os.strerror(number))))


def on_a_thread(function):
    """A wait without a limit then fails the test, and does not hang it."""
    outcome = Future()

    def run():
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome.result(60)


@contextlib.contextmanager
def held_elsewhere(path):
    """As by a process that was stopped."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def can_lock(*arguments):
    with locks.one_of(*arguments) as is_held:
        return is_held


def test_each_lock_has_one_holder_at_a_time(tmp_path):
    paths = [tmp_path / "a.lock", tmp_path / "b.lock"]
    with locks.one_of(paths, 0) as first, locks.one_of(paths, 0) as second:
        assert (first, second, can_lock(paths, 0)) == (True, True, False)
    assert can_lock(paths, 0)


@NO_FLOCK
@pytest.mark.parametrize("leftover", ["", "4242\nanother-host\n"])
def test_without_flock_a_leftover_file_is_no_holder(code, leftover, tmp_path, monkeypatch, recwarn):
    (path := tmp_path / "a.lock").write_text(leftover)
    refuse_flock(monkeypatch, code)
    assert can_lock([path], 0)
    assert not recwarn.list


@pytest.mark.parametrize("has_flock", [True, False])
@pytest.mark.parametrize("patience", [(), (math.inf,), (0,)], ids=["default", "infinite", "none"])
def test_every_wait_for_a_lock_ends(patience, has_flock, tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "LONGEST_WAIT_S", 0.1, raising=False)
    if not has_flock:
        refuse_flock(monkeypatch, "ENOLCK")
    paths = [tmp_path / "a.lock"]
    with locks.one_of(paths, 0) as is_held:
        assert is_held
        assert not on_a_thread(lambda: can_lock(paths, *patience))
    assert can_lock(paths, 0)
