import os
from unittest.mock import Mock

import pytest

from tests.build.fake_nvcc import source_that
from torch_cutlass_tune.build import cache
from torch_cutlass_tune.build.source import Binary

MARK = cache.marks("another toolchain")


def add(directory, source):
    path = cache.directory(directory) / f"{cache.source_key(source)}-cuda12-{MARK}.so"
    cache.save(path, source.symbol, Binary(source.symbol.encode(), 0, 0, False, 0))
    return path


@pytest.mark.parametrize("among", [MARK, None], ids=["by mark", "from any nvcc"])
def test_lookups_do_not_each_list_the_directory(among, tmp_path, monkeypatch):
    sources = [source_that(name=f"k{i}") for i in range(100)]
    paths = [add(tmp_path, source) for source in sources[:50]]
    for name in ("listdir", "scandir"):
        monkeypatch.setattr(os, name, Mock(wraps=getattr(os, name)))
    found = [cache.built_elsewhere(tmp_path, source, among) for source in sources]
    assert [one and one[0] for one in found] == paths + [None] * 50
    assert cache.names(tmp_path, "nvcc") == sorted(path.name for path in paths)
    assert os.listdir.call_count + os.scandir.call_count <= 2


def test_a_lookup_sees_what_was_added_or_removed_since_the_last(tmp_path):
    for source in (source_that(name=f"k{i}") for i in range(10)):
        assert cache.built_elsewhere(tmp_path, source, MARK) is None
        path = add(tmp_path, source)
        assert cache.built_elsewhere(tmp_path, source, MARK)[0] == path
        path.unlink()
        assert cache.names(tmp_path, "nvcc") == []


def test_a_change_that_leaves_the_directorys_times_alone_is_seen_too(tmp_path, monkeypatch):
    monkeypatch.setattr("torch_cutlass_tune.build.listing._LONGEST_TICK_S", 0)
    add(tmp_path, source_that(name="first"))
    status = cache.directory(tmp_path).stat()
    assert cache.built_elsewhere(tmp_path, source_that(), MARK) is None
    add(tmp_path, source_that())
    with monkeypatch.context() as coarse_clock:
        coarse_clock.setattr("pathlib.Path.stat", lambda *_, **__: status)
        assert cache.built_elsewhere(tmp_path, source_that(), MARK)
