"""The real worker processes, running functions that need no GPU."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest

from tests.helpers import ROOT, run_python
from torch_cutlass_tune.profiler import worker as module
from torch_cutlass_tune.profiler.worker import Worker, WorkerError

LONG = 300


@pytest.fixture(scope="module")
def started():
    worker = Worker()
    yield worker
    worker.shut_down()


@pytest.fixture
def worker(started):
    with started.in_use():
        started.call(os.getpid, timeout_s=LONG)
        yield started


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def assert_all_end(pids):
    give_up = time.monotonic() + 30
    while any(map(is_running, pids)) and time.monotonic() < give_up:
        time.sleep(0.05)
    assert not any(map(is_running, pids))


@pytest.mark.parametrize(
    ("call", "timeout_s", "kind", "message"),
    [
        ((time.sleep, LONG), 0.2, "timeout", "did not finish"),
        ((ctypes.string_at, 8), LONG, "crash", f"status {-signal.SIGSEGV}"),
        ((os._exit, 3), LONG, "crash", "status 3"),
        ((int, "x"), LONG, "crash", "ValueError: invalid literal"),
    ],
    ids=["hang", "illegal access", "exit", "exception"],
)
def test_a_fault_costs_one_call_and_one_process(worker, call, timeout_s, kind, message):
    before = worker.call(os.getpid, timeout_s=LONG)
    with pytest.raises(WorkerError, match=message) as raised:
        worker.call(*call, timeout_s=timeout_s)
    assert raised.value.kind == kind
    assert not is_running(before)
    assert worker.call(os.getpid, timeout_s=LONG) not in (before, os.getpid())


# Runs in the worker. A wait for the GPU leaves a line in the log.
PRETEND_GPU = """
import torch
torch.cuda.is_initialized = lambda: True
torch.cuda.synchronize = lambda: print("synchronised", file=open(log, "a"), flush=True)
"""
SLOW_CALL = """
import time
print("started", file=open(log, "a"), flush=True)
time.sleep(1)
print("finished", file=open(log, "a"), flush=True)
"""
ENDED_CLEANLY = ["started", "finished", "synchronised"]


def test_a_worker_that_is_stopped_waits_for_the_gpu_and_exits_by_itself(worker, tmp_path):
    worker.call(exec, PRETEND_GPU, {"log": (log := tmp_path / "log")}, timeout_s=LONG)
    assert worker.stop() == 0
    assert log.read_text().split() == ["synchronised"]


def test_a_call_that_is_only_late_is_not_killed(worker, tmp_path):
    log = tmp_path / "log"
    with pytest.raises(WorkerError, match="did not finish"):
        worker.call(exec, PRETEND_GPU + SLOW_CALL, {"log": log}, timeout_s=0.5)
    assert log.read_text().split() == ENDED_CLEANLY


@pytest.mark.parametrize("ending", ["ctrl-c", "exit", "kill", "terminate all"])
def test_however_its_parent_ends_the_worker_finishes_its_call(ending, tmp_path):
    script = f"""
        import os, signal, sys, threading
        from torch_cutlass_tune.profiler.worker import shared
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def search():
            with shared.in_use():
                print(*[shared.call(f, timeout_s=300) for f in (os.getppid, os.getpid)], flush=True)
                shared.call(exec, sys.argv[1], {{"log": sys.argv[2]}}, timeout_s=300)
        if {ending == "exit"}:
            threading.Thread(target=search, daemon=True).start()
        else:
            search()
        sys.stdin.read()
    """
    log = tmp_path / "log"
    command = [sys.executable, "-c", textwrap.dedent(script), PRETEND_GPU + SLOW_CALL, log]
    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        pids = list(map(int, process.stdout.readline().split()))
        while not log.exists() and process.poll() is None:
            time.sleep(0.01)
        if ending == "terminate all":
            for pid in (process.pid, *pids):
                os.kill(pid, signal.SIGTERM)
        elif ending != "exit":
            process.send_signal(signal.SIGINT if ending == "ctrl-c" else signal.SIGKILL)
    assert_all_end(pids)
    assert log.read_text().split() == ENDED_CLEANLY


HALF_A_REPLY = """
import pickle, sys, time
sys._getframe(1).f_locals["connection"].sendall(pickle.dumps((True, bytes(100)))[:50])
time.sleep(300)
"""


@pytest.mark.parametrize("stall", ["before it reads the call", "halfway through its reply"])
def test_a_worker_that_stalls_is_a_timeout(worker, stall):
    pid, call = worker.call(os.getpid, timeout_s=LONG), (exec, HALF_A_REPLY, {})
    if stall == "before it reads the call":
        os.kill(pid, signal.SIGSTOP)
        call = len, bytes(2**24)
    rescue = threading.Timer(60, os.kill, [pid, signal.SIGKILL])  # so that a hang is a failure
    rescue.start()
    try:
        with pytest.raises(WorkerError, match="did not finish"):
            worker.call(*call, timeout_s=0.5)
    finally:
        rescue.cancel()
    assert not is_running(pid)
    assert worker.call(abs, -7, timeout_s=LONG) == 7


def test_the_worker_has_torchs_own_allocator_and_a_float32_reference(monkeypatch):
    variables = {
        "PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync",
        "PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync",
        "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
        "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1",
        "PYTORCH_TUNABLEOP_ENABLED": "1",
        "PYTHONWARNINGS": "error::UserWarning",
        "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "50",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    worker = Worker()

    def ask(expression):
        return worker.call(eval, f"__import__('torch').{expression}", timeout_s=LONG)

    try:
        assert ask("cuda.get_allocator_backend()") == "native"
        assert not ask("backends.cuda.matmul.allow_tf32")
        inherited = [name for name in variables if worker.call(os.getenv, name, timeout_s=LONG)]
    finally:
        worker.shut_down()
    assert inherited == ["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"]


def test_a_server_that_was_killed_is_replaced(worker):
    server, child = (worker.call(f, timeout_s=LONG) for f in (os.getppid, os.getpid))
    os.kill(server, signal.SIGKILL)
    assert_all_end([server, child])
    assert worker.call(os.getppid, timeout_s=LONG) != server


def test_the_server_imports_neither_inductor_nor_the_driver(worker):
    source = "[name for name in __import__('sys').modules if name.startswith('torch._inductor')]"
    assert worker.call(eval, source, timeout_s=LONG) == []
    assert not worker.call(eval, "__import__('torch').cuda.is_initialized()", timeout_s=LONG)


def test_a_forked_child_leaves_its_parents_worker_alone():
    output = run_python("""
        import os, sys
        from torch_cutlass_tune.profiler.worker import shared
        before = shared.call(os.getpid, timeout_s=300)
        if os.fork() == 0:
            shared.stop()
            sys.exit()
        os.wait()
        print(shared.call(os.getpid, timeout_s=300) == before)
    """)
    assert output.strip() == "True"


def test_a_dead_worker_sends_no_sigpipe(worker):
    received = []
    os.kill(pid := worker.call(os.getpid, timeout_s=LONG), signal.SIGKILL)
    assert_all_end([pid])
    before = signal.signal(signal.SIGPIPE, lambda *_: received.append("SIGPIPE"))
    try:
        with pytest.raises(WorkerError, match="status -9"):
            worker.call(os.getpid, timeout_s=LONG)
    finally:
        signal.signal(signal.SIGPIPE, before)
    assert received == []


def test_an_idle_worker_ends_by_itself(monkeypatch):
    monkeypatch.setattr(module, "_IDLE_S", 0.1)
    socket.setdefaulttimeout(0.001)  # which must not reach our sockets
    try:
        with (worker := Worker()).in_use():
            pids = [worker.call(f, timeout_s=LONG) for f in (os.getppid, os.getpid)]
    finally:
        socket.setdefaulttimeout(None)
    assert_all_end(pids)


def test_a_server_that_cannot_start_says_why(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('no torch here')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(WorkerError, match="could not start: ImportError: no torch here"):
        Worker().call(os.getpid, timeout_s=LONG)


def test_it_works_without_a_main_guard_in_a_daemonic_process(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        textwrap.dedent("""
        import multiprocessing
        from torch_cutlass_tune.profiler.worker import shared
        print("main ran", flush=True)
        call = lambda: print(shared.call(abs, -7, timeout_s=300), flush=True)
        child = multiprocessing.get_context("fork").Process(target=call, daemon=True)
        child.start()
        child.join()
        """)
    )
    output = run_python(f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')")
    assert output.splitlines() == ["main ran", "7"]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_no_process_is_left_behind(ending):
    # As a notebook does, this outlives Ctrl-C. Like a data loader, its fork outlives a kill.
    script = """
        import os, signal, sys, time
        from torch_cutlass_tune.profiler.worker import shared
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with shared.in_use():
                pids = [shared.call(f, timeout_s=300) for f in (os.getppid, os.getpid)]
                if os.fork() == 0:
                    os._exit(len(sys.stdin.read()))
                print(*pids, flush=True)
                shared.call(time.sleep, 300, timeout_s=300)
        except KeyboardInterrupt:
            sys.stdin.read()
    """
    with subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(script)],
        cwd=ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        pids = process.stdout.readline().split()
        assert [is_running(int(pid)) for pid in pids] == [True, True]
        process.send_signal(ending)
        assert_all_end([int(pid) for pid in pids])
        assert ending == signal.SIGKILL or process.poll() is None
