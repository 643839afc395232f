import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest

from tests.build.fake_nvcc import source_that
from tests.helpers import run_python
from torch_cutlass_tune.build import machine, pool
from torch_cutlass_tune.build.jobs import Urgency
from torch_cutlass_tune.build.source import BuildError, RejectedError
from torch_cutlass_tune.config.snapshot import current_settings

pytestmark = [pytest.mark.nvrtc, pytest.mark.usefixtures("fake_nvcc")]  # for CUTLASS's headers


def build_as_a_new_process(source):
    pool._builds.clear()
    return pool.wait_for(pool.build(source, current_settings()))


def fails(*lines):
    return f"print(*{lines!r}, sep='\\n'); sys.exit(1)"


REJECTED = {
    "no_such_name": fails('kernel.cu(1): error: identifier "no_such_name" is undefined'),
    "host": fails("kernel.cu:26:33: error: the host compiler objects"),
    "spills 48 bytes": "print('0 bytes stack frame, 48 bytes spill stores, 48 bytes spill loads')",
    "serialised": "print('(C7510) wgmma.mma_async instructions are serialized')",
    "wgmma": "print('(C7517) warpgroup.wait is injected in around line 1913 by compiler')",
}


@pytest.mark.parametrize("reason", REJECTED)
def test_a_rejection_is_remembered_until_the_source_or_the_toolchain_changes(reason, fake_nvcc):
    def tries_after(source):
        with pytest.raises(RejectedError, match=reason):
            build_as_a_new_process(source)
        assert reason in str(pool.obstacle(source, current_settings()))
        return fake_nvcc.events().count("start")

    source = source_that(REJECTED[reason])
    assert [tries_after(source), tries_after(source)] == [1, 1]
    assert tries_after(replace(source, text=source.text + "// edited")) == 2
    fake_nvcc.use("13.1.0")
    assert pool.obstacle(source, current_settings()) is None
    assert tries_after(source) == 3


@pytest.mark.parametrize(
    "action",
    [
        "os.kill(os.getpid(), 9)",
        fails("nvcc error   : 'cicc' died due to signal 9 (Kill signal)"),
        fails("kernel.cu(1): error: out of memory"),
        fails("kernel.cu:1:1: fatal error: error writing to x.ii: No space left on device"),
        fails("kernel.cu:1:1: error: error writing to x.ii: File too large"),
        fails("<command-line>: fatal error: cuda_runtime.h: No such file or directory"),
        fails("ld: cannot find -lcudart_static", "collect2: error: ld returned 1 exit status"),
        fails("host_config.h:143:2: error: #error -- unsupported GNU version!"),
    ],
)
def test_a_fault_of_the_machine_is_not_remembered(action, fake_nvcc):
    for _ in range(2):
        error = pool.build(source_that(action), current_settings()).exception()
        assert type(error) is BuildError
    assert fake_nvcc.events() == ["start", "start"]


def test_a_library_built_elsewhere_serves_a_machine_without_nvcc_if_it_fits_the_driver(fake_nvcc):
    source, settings = source_that(), current_settings()
    build_as_a_new_process(source)
    fake_nvcc.use(None)
    before = pool.version("nvcc", source.arch, settings)
    assert build_as_a_new_process(source).code == b"a library from 13.0.1"
    assert "does not run as nvcc" in str(pool.obstacle(source_that(name="other"), settings))

    fake_nvcc.set_driver((12, 8))
    with pytest.raises(BuildError, match=r"install a CUDA toolkit from 12\.0 to 12\.x"):
        build_as_a_new_process(source)
    fake_nvcc.use("12.8.1")
    build_as_a_new_process(source)
    fake_nvcc.use(None)
    assert build_as_a_new_process(source).code == b"a library from 12.8.1"
    assert pool.version("nvcc", source.arch, settings) != before


@pytest.mark.parametrize("writable", [True, False])
@pytest.mark.parametrize(("threads", "by_memory"), [(2, 8), (8, 2)])
def test_jobs_are_bounded_by_threads_and_by_memory(
    threads, by_memory, writable, fake_nvcc, monkeypatch
):
    monkeypatch.setattr(machine, "parallel_jobs", lambda job_bytes: by_memory)
    settings = replace(current_settings(), build_jobs=threads)
    if not writable:
        settings.cache_dir.write_text("a file, where a directory is needed")
    pending = [pool.build(source_that("time.sleep(0.3)", f"k{i}"), settings) for i in range(5)]
    assert all(binary.result().code for binary in pending)
    running = itertools.accumulate(1 if event == "start" else -1 for event in fake_nvcc.events())
    assert max(running) <= 2


BUILD = """
    import pathlib, time
    from tests.build.fake_nvcc import source_that
    from torch_cutlass_tune.build.pool import build
    from torch_cutlass_tune.config.snapshot import current_settings
    def wait_until(done):
        while not done():
            time.sleep(0.02)
"""


def test_processes_that_start_cold_together_build_a_kernel_once(fake_nvcc, tmp_path):
    script = f"""{BUILD}
    import os
    here = pathlib.Path({str(tmp_path)!r})
    (here / f"ready{{os.getpid()}}").touch()
    wait_until(lambda: len(list(here.glob("ready*"))) == 3)
    print(build(source_that("time.sleep(1)"), current_settings()).result().code)
    """
    with ThreadPoolExecutor(3) as threads:
        assert set(threads.map(run_python, [script] * 3)) == {"b'a library from 13.0.1'\n"}
    assert fake_nvcc.events() == ["start", "end"]


@pytest.mark.parametrize("end", ["sys.exit()", "os._exit(0)"], ids=["exit", "as if killed"])
def test_the_end_of_the_process_stops_nvcc_and_leaves_nothing_behind(end, fake_nvcc, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    run_python(
        f"""{BUILD}
    import os, sys
    for name in "abc":
        build(source_that("time.sleep(3000)", name), current_settings())
    wait_until(pathlib.Path({str(fake_nvcc.log)!r}).read_text)
    {end}
        """,
        TMPDIR=str(scratch),
        TORCHINDUCTOR_COMPILE_THREADS="1",
    )
    _, pid = fake_nvcc.log.read_text().split()

    def is_running():
        with contextlib.suppress(OSError):
            return Path("/proc", pid, "cmdline").read_text()

    deadline = time.monotonic() + 30
    while is_running() or list(scratch.glob("cutlass_tune_*")):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert pool.obstacle(source_that("time.sleep(3000)", "a"), current_settings()) is None


def test_an_interrupted_search_stops_its_builds_and_can_start_them_again(fake_nvcc):
    settings = replace(current_settings(), build_jobs=1)
    sources = [source_that("time.sleep(3000)"), source_that(name="queued")]
    builds = [pool.build(source, settings, Urgency.AWAITED) for source in sources]
    while not fake_nvcc.events():
        time.sleep(0.02)
    pool.interrupt()
    assert [type(build.exception(60)) for build in builds] == [BuildError] * 2
    assert fake_nvcc.events() == ["start"]
    assert pool.build(sources[1], settings).result(60).code


def test_a_library_that_is_damaged_or_unreadable_is_not_available(fake_nvcc, monkeypatch, caplog):
    source, settings = source_that(), current_settings()
    build_as_a_new_process(source)
    fake_nvcc.use(None)
    with monkeypatch.context() as another_user:
        another_user.setattr("os.listdir", Mock(side_effect=PermissionError))
        assert isinstance(pool.obstacle(source, settings), BuildError)
    assert "cannot be read" in caplog.text
    assert pool.obstacle(source, settings) is None
    next(settings.cache_dir.glob("binaries/*.so")).write_text("a lib")
    assert isinstance(pool.obstacle(source, settings), BuildError)


def test_the_runtime_headers_of_torchs_cuda_never_hide_nvccs_own():
    check = (
        "dirs = [pathlib.Path(a[2:]) for a in sys.argv if a.startswith('-I')]; "
        "found = lambda name: any((d / name).exists() for d in dirs); "
        "assert found('cccl/cuda/std/cstdint') and found('cuda/std/cstdint'); "
        "assert not found('cuda_runtime.h')"
    )
    assert build_as_a_new_process(source_that(check)).code
