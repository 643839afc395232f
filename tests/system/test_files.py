import contextlib
import os
import stat
from unittest.mock import Mock

import pytest

from torch_cutlass_tune.report import destination
from torch_cutlass_tune.store import bundle, record
from torch_cutlass_tune.system import files

AS_ROOT = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
OTHER = 65534

WRITERS = {
    "export": lambda path: bundle.KIND.write(path, bundle.Bundle([]).dumps()),
    "record": lambda path: record.add(path, []),
    "page": lambda path: destination.write(path, "<!doctype html>"),
}


@contextlib.contextmanager
def umask(mask):
    before = os.umask(mask)
    try:
        yield
    finally:
        os.umask(before)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664], ids=oct)
def test_a_file_that_is_written_over_keeps_its_mode(kind, mode, tmp_path):
    path = tmp_path / "file"
    with umask(0o022):
        WRITERS[kind](path)
        assert mode_of(path) == 0o644
        path.write_bytes(b"")
        path.chmod(mode)
        os.utime(path, (0, 0))
        WRITERS[kind](path)
    assert mode_of(path) == mode
    assert path.read_bytes()
    assert path.stat().st_mtime > 0


def test_the_replacement_of_a_private_file_is_private_from_the_start(tmp_path, monkeypatch):
    (path := tmp_path / "file").touch(0o600)
    modes, stock = [], os.open

    def watched(*arguments):
        descriptor = stock(*arguments)
        modes.append(stat.S_IMODE(os.fstat(descriptor).st_mode))
        return descriptor

    monkeypatch.setattr(os, "open", watched)
    with umask(0):
        files.write_atomically(path, b"new")
    assert modes == [0o600]


@AS_ROOT
@pytest.mark.parametrize(
    ("may_chown", "expected"), [(True, (OTHER, OTHER, 0o640)), (False, (0, 0, 0o600))]
)
def test_a_groups_rights_never_pass_to_another_group(may_chown, expected, tmp_path, monkeypatch):
    (path := tmp_path / "file").touch()
    path.chmod(0o640)
    os.chown(path, OTHER, OTHER)
    if not may_chown:
        monkeypatch.setattr(os, "chown", Mock(side_effect=PermissionError))
    files.write_atomically(path, b"new")
    assert (path.stat().st_uid, path.stat().st_gid, mode_of(path)) == expected
