"""No build, and no wait for one, is without a limit."""

import platform
import threading
from concurrent.futures import Future
from dataclasses import replace

import pytest

from tests.build.fake_nvcc import source_that
from tests.cli.test_cli import invoke
from tests.system.test_locks import NO_FLOCK, held_elsewhere, on_a_thread, refuse_flock
from torch_cutlass_tune.build import cache, machine, nvcc, pool
from torch_cutlass_tune.build.source import BuildError
from torch_cutlass_tune.config.snapshot import current_settings
from torch_cutlass_tune.system import locks

pytestmark = pytest.mark.nvrtc  # for CUTLASS's headers

SOURCE = source_that()


@pytest.fixture
def settings(fake_nvcc, monkeypatch):
    monkeypatch.setattr(machine, "parallel_jobs", lambda job_bytes: 1)
    return replace(current_settings(), build_jobs=1)


@pytest.fixture
def lock_files(settings):
    path = cache.binary_path(settings.cache_dir, SOURCE, pool.toolchain_for("nvcc", SOURCE.arch))
    slot = settings.cache_dir / "locks" / f"{platform.node()}-0.lock"
    return {"binary": path.with_suffix(".lock"), "slot": slot}


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(locks, "LONGEST_WAIT_S", 0.1, raising=False)


@pytest.fixture
def stuck():
    yield (released := threading.Event()).wait
    released.set()


@NO_FLOCK
def test_without_flock_leftover_lock_files_do_not_hold_up_a_build(
    code, settings, lock_files, monkeypatch
):
    for path in lock_files.values():
        path.parent.mkdir(parents=True)
        path.write_text("4242\nanother-host\n")
    refuse_flock(monkeypatch, code)
    assert pool.build(SOURCE, settings).result(60).code


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("lock", ["binary", "slot"])
def test_we_build_it_ourselves_if_a_stopped_process_holds_a_lock(
    lock, settings, lock_files, monkeypatch
):
    monkeypatch.setattr(machine, "free_memory", lambda: nvcc.JOB_BYTES)
    with held_elsewhere(lock_files[lock]):
        assert pool.build(SOURCE, settings).result(60).code
    assert pool.cached(SOURCE, settings)


@pytest.mark.usefixtures("impatient")
def test_without_a_slot_or_memory_a_build_fails_and_can_be_tried_again(
    settings, lock_files, monkeypatch
):
    monkeypatch.setattr(machine, "free_memory", lambda: nvcc.JOB_BYTES - 1)
    with held_elsewhere(lock_files["slot"]), pytest.raises(BuildError, match="no memory"):
        pool.build(SOURCE, settings).result(60)
    assert pool.build(SOURCE, settings).result(60).code


@pytest.mark.usefixtures("impatient")
def test_a_build_gives_up_on_a_slot_that_one_of_our_threads_keeps(settings):
    with machine.slot(settings.cache_dir, nvcc.JOB_BYTES), pytest.raises(BuildError, match="turn"):
        pool.build(SOURCE, settings).result(60)


def test_a_compiler_that_is_stopped_is_killed_at_its_limit(settings, monkeypatch):
    monkeypatch.setattr(nvcc, "_TIMEOUT_S", 1)
    with pytest.raises(BuildError, match="nvcc did not finish"):
        pool.build(source_that("import signal; os.killpg(0, signal.SIGSTOP)"), settings).result(60)


def test_a_job_that_is_stuck_fails_and_makes_way_for_the_next(settings, stuck, monkeypatch):
    monkeypatch.setattr(pool, "_BESIDE_LIMIT_S", 0.1, raising=False)
    first, queued = pool.run_beside(stuck, settings), pool.build(SOURCE, settings)
    with pytest.raises(BuildError, match="did not end"):
        first.result(60)
    assert queued.result(60).code


def test_a_build_that_is_stuck_fails(settings, stuck, monkeypatch):
    monkeypatch.setattr(pool, "_JOB_LIMIT_S", {"nvcc": 0.1}, raising=False)
    monkeypatch.setattr(cache, "save", lambda *_: stuck())
    with pytest.raises(BuildError, match="did not end"):
        pool.build(SOURCE, settings).result(60)


def test_a_wait_for_a_queued_build_ends(monkeypatch):
    monkeypatch.setattr(pool, "_WAIT_LIMIT_S", 0.1, raising=False)
    with pytest.raises(BuildError, match="did not end"):
        on_a_thread(lambda: pool.wait_for(Future()))


@pytest.mark.usefixtures("fake_nvcc")
def test_the_build_command_ends_if_its_builds_never_do(monkeypatch):
    monkeypatch.setattr(pool, "_WAIT_LIMIT_S", 0.1, raising=False)
    monkeypatch.setattr(pool, "build", lambda *_: Future())
    result = on_a_thread(lambda: invoke("build --shape 64x64x64 --cap 1"))
    assert result.exit_code == 1
    assert "did not end" in result.stdout
