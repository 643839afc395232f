"""The server that precompiles headers, and forks a process for each build."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from tests.helpers import run_python
from torch_cutlass_tune.build import nvrtc
from torch_cutlass_tune.build.source import BuildError, Source
from torch_cutlass_tune.build.toolchain import find_toolchain

pytestmark = pytest.mark.nvrtc

KERNEL = '#include "value.cuh"\nnamespace {{}}\nextern "C" __global__ void k(int* p) {{ *p = {}; }}'


@pytest.fixture
def build(tmp_path):
    (tmp_path / "value.cuh").write_text("constexpr int kValue = 1;")

    def build(value="kValue"):
        source = Source("k", KERNEL.format(value), "sm_90a", tmp_path)
        return nvrtc.compile_source(source, find_toolchain()).code

    nvrtc.stop_all()
    yield build
    nvrtc.stop_all()


def the_server():
    (server,) = nvrtc._servers.values()
    return server


def has_ended(server):
    server.watcher.join(60)
    return not server.watcher.is_alive()


def test_builds_share_one_server_and_do_not_see_each_other(build):
    first, server = build(), the_server()
    with pytest.raises(BuildError, match="no_such_name"):
        build("no_such_name")
    with ThreadPoolExecutor(4) as threads:
        codes = list(threads.map(build, ["kValue", "2", "3", "kValue"]))
    assert codes[0] == codes[3] == first
    assert len(set(codes)) == 3
    assert the_server() is server


def test_the_headers_are_precompiled_and_leave_no_file(build, tmp_path, monkeypatch):
    if find_toolchain().nvrtc < (12, 8):
        pytest.skip("this NVRTC cannot precompile")
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    with pytest.raises(BuildError, match="using precompiled header"):
        build("no_such_name")
    assert list(temporary.iterdir()) == []


def test_an_nvrtc_that_cannot_precompile_builds_too(tmp_path):
    (tmp_path / "value.cuh").write_text("constexpr int kValue = 1;")
    source = Source("k", KERNEL.format("no_such_name"), "sm_90a", tmp_path)
    with pytest.raises(BuildError, match="no_such_name") as error:
        nvrtc.compile_source(source, replace(find_toolchain(), nvrtc=(12, 6)))
    assert "precompiled" not in str(error.value)


def test_an_idle_server_ends_and_the_next_build_starts_another(build, monkeypatch):
    monkeypatch.setattr(nvrtc, "_IDLE_S", 0.01)
    first = build()
    assert has_ended(the_server())
    for pause_s in (0, 0.005, 0.01, 0.02):  # some come just as it ends
        time.sleep(pause_s)
        assert build() == first


def test_a_killed_server_is_replaced(build):
    first, server = build(), the_server()
    os.kill(server.process.pid, signal.SIGKILL)
    assert has_ended(server)
    assert build() == first


def test_a_stopped_server_fails_a_build_at_its_limit(build, monkeypatch):
    monkeypatch.setattr(nvrtc, "_TIMEOUT_S", 3)
    nvrtc.warm_up(Source("k", "", "sm_90a", Path()), find_toolchain())
    server = the_server()
    os.kill(server.process.pid, signal.SIGSTOP)
    try:
        with pytest.raises(BuildError, match="did not finish"):
            nvrtc.compile_source(Source("k", "", "sm_90a", Path()), find_toolchain())
    finally:
        os.kill(server.process.pid, signal.SIGCONT)


def test_an_interrupt_ends_the_server(build):
    build()
    server = the_server()
    nvrtc.stop_all()
    assert has_ended(server)


def test_the_server_ends_with_a_parent_that_is_killed_although_a_fork_lives_on():
    output = run_python("""
        import os, pathlib, time
        from torch_cutlass_tune.build import nvrtc, source, toolchain
        read, write = os.pipe()
        if os.fork() == 0:
            empty = source.Source("k", "", "sm_90a", pathlib.Path())
            nvrtc.compile_source(empty, toolchain.find_toolchain())
            (server,) = nvrtc._servers.values()
            if os.fork() == 0:
                status = pathlib.Path(f"/proc/{server.process.pid}/cmdline")
                end = time.monotonic() + 30
                while time.monotonic() < end and status.exists() and status.read_bytes():
                    time.sleep(0.05)
                os.write(write, b"ended" if time.monotonic() < end else b"alive")
            os._exit(0)
        print(os.read(read, 5).decode())
    """)
    assert output.split() == ["ended"]
