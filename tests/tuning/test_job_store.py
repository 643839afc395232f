"""The job's store when it stops answering, and when it outlives a restart of the job."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch.distributed as dist

from tests.helpers import ROOT
from tests.lowering.test_caches import compile_again
from torch_cutlass_tune import store
from torch_cutlass_tune.tuning import job_store, ranks

SERVER = """
import sys, torch.distributed as dist
server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
print(server.port, flush=True)
sys.stdin.read()
"""


class Server:
    def __init__(self, process):
        self.pid, self.port = process.pid, int(process.stdout.readline())

    def client(self):
        """Under a prefix of its own, as a process group's is."""
        return dist.PrefixStore(os.urandom(8).hex(), dist.TCPStore("127.0.0.1", self.port))

    @contextlib.contextmanager
    def stopped(self):
        """It goes on after a minute in any case, so that a hang is a failure."""
        os.kill(self.pid, signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)
        rescue = threading.Timer(60, os.kill, [self.pid, signal.SIGCONT])
        rescue.start()
        try:
            yield
        finally:
            rescue.cancel()
            os.kill(self.pid, signal.SIGCONT)


@pytest.fixture(scope="module")
def server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SERVER], **pipes) as process:
        yield Server(process)


@pytest.mark.parametrize("has_answered", [False, True], ids=["at once", "later"])
def test_a_rank_whose_store_stops_answering_chooses_alone(
    has_answered, server, stand_in, caplog, monkeypatch
):
    with job_store.joined(client := server.client()):
        client.set("the user's", "value")
        if has_answered:
            assert ranks.offer("key", b"first") == b"first"
        monkeypatch.setattr(job_store, "TIME_LIMIT_S", 0.2)
        with server.stopped():
            assert compile_again(stand_in) == (False, 3, True)
            assert ranks.offer("key", b"second") == b"second"
        assert not ranks.is_in_job()
    assert caplog.text.count("chooses kernels alone") == 1
    assert "no answer in 0.2 s" in caplog.text
    assert [client.get("the user's"), client.add("count", 2)] == [b"value", 2]


def test_ranks_still_agree_while_a_thread_waits_on_the_store(server, caplog):
    client = server.client()
    other_rank = client.clone()
    with job_store.joined(other_rank):
        ranks.offer("key", b"theirs")
    with ThreadPoolExecutor(2) as threads, job_store.joined(client):
        waiting = threads.submit(client.wait, ["go"])
        time.sleep(0.2)
        try:
            assert threads.submit(ranks.offer, "key", b"ours").result(60) == b"theirs"
            assert not waiting.done()
        finally:
            other_rank.set("go", "now")
    assert "alone" not in caplog.text


def test_a_process_exits_cleanly_though_the_answer_comes_while_it_does(server):
    script = f"""
        import os, sys, time, torch.distributed as dist
        from torch_cutlass_tune.tuning import job_store, ranks
        class WhilePythonShutsDown:
            def __del__(self, write=os.write, sleep=time.sleep):
                write(1, b"shutting down\\n")
                sleep(1)
        with job_store.joined(dist.TCPStore("127.0.0.1", {server.port})):
            print(ranks.peek("key"), flush=True)
            sys.stdin.readline()
            job_store.TIME_LIMIT_S = 0.2
            print(ranks.peek("key"), ranks.is_in_job(), flush=True)
        sys.last = WhilePythonShutsDown()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(script)], cwd=ROOT, **pipes
    ) as rank:
        assert rank.stdout.readline() == "None\n"
        with server.stopped():
            rank.stdin.close()
            assert rank.stdout.readline() == "None False\n"
            assert rank.stdout.readline() == "shutting down\n"
    assert rank.returncode == 0


def test_a_store_that_the_job_has_dropped_is_not_kept_alive():
    with job_store.joined(kept := dist.TCPStore("127.0.0.1", 0, is_master=True)):
        assert ranks.offer("key", b"value") == b"value"
    reference = weakref.ref(kept)
    del kept
    for thread in threading.enumerate():
        if thread.name.startswith("cutlass_tune bounded"):
            thread.join(60)
    gc.collect()
    assert reference() is None


class Job:
    """Ranks of torchrun in one process. The store stays, and each rank has its own view of it."""

    def __init__(self, monkeypatch, entry):
        self.monkeypatch, self.entry, self.store = monkeypatch, entry, dist.HashStore()

    def start(self, *restarts_of_hosts, per_host=1):
        hosts = [host for host in enumerate(restarts_of_hosts) for _ in range(per_host)]
        return [self._rank(number, len(hosts), *host) for number, host in enumerate(hosts)]

    def _rank(self, number, of, host, restarts):
        view, name = dist.PrefixStore("job", self.store), os.urandom(8).hex()
        variables = {"RANK": number, "WORLD_SIZE": of, "GROUP_RANK": host}
        variables |= {"TORCHELASTIC_RESTART_COUNT": restarts, "TORCHELASTIC_USE_AGENT_STORE": True}

        def run(function, *arguments):
            with self.monkeypatch.context() as patch, job_store.joined(view):
                for variable, value in variables.items():
                    patch.setenv(variable, str(value))
                patch.setattr(job_store, "_name_of_process", lambda _: name)
                patch.setattr(job_store, "is_joined", lambda: False)  # as in a process group
                return function(*arguments)

        return run

    def outcome(self, reason, provisional):
        decision = replace(self.entry.decision, reason=reason)
        return ranks.Outcome(replace(self.entry, decision=decision), provisional)


@pytest.fixture
def job(stand_in, cache_dir, monkeypatch):
    compile_again(stand_in)
    return Job(monkeypatch, *store.all_entries(cache_dir))


@pytest.mark.parametrize(
    "restarts",
    [(1, 1), (0, 1), (0, 0), (0, 0, 0), (0,)],
    ids=["all failed", "one failed", "a host is replaced", "a host joins", "a host leaves"],
)
@pytest.mark.parametrize("first", [0, -1])
def test_a_restart_ends_provisional_decisions_and_keeps_the_others(job, restarts, first):
    fallback, sound = job.outcome("no memory", True), job.outcome("fastest", False)
    for rank in job.start(0, 0, per_host=2):
        assert rank(ranks.agree, "hindered", fallback) == fallback
        assert rank(ranks.agree, "settled", sound) == sound

    for attempt in range(2):
        members = job.start(*restarts, per_host=2)
        members.insert(0, members.pop(first))
        assert members[0](ranks.first_outcome, "hindered") is None
        own = [job.outcome(f"{attempt} {number}", True) for number in range(len(members))]
        for rank, outcome in zip(members, own, strict=True):
            assert rank(ranks.agree, "hindered", outcome) == own[0]
            assert rank(ranks.first_outcome, "settled") == sound


def test_a_rank_that_had_compiled_nothing_learns_of_a_restart_from_its_host(job):
    job.start(0, per_host=2)[0](ranks.agree, "topic", job.outcome("no memory", True))
    assert job.start(1, per_host=2)[1](ranks.first_outcome, "topic") is None


def test_a_rank_that_cannot_tell_of_a_restart_follows_one_that_can(job):
    job.start(0, 0)[0](ranks.agree, "topic", job.outcome("no memory", True))
    knowing, unknowing = job.start(0, 0)
    assert unknowing(ranks.first_outcome, "another topic") is None
    again = knowing(ranks.agree, "topic", job.outcome("a build failed", True))
    assert again.entry.decision.reason == "a build failed"
    assert unknowing(ranks.first_outcome, "topic") == again


def test_claims_of_tasks_hold_across_hosts_and_end_with_the_attempt(job):
    assert job.start(0, 0)[0](ranks.offer, "claim", b"before") == b"before"
    one, other = job.start(1, 0)
    assert one(ranks.offer, "claim", b"after") == other(ranks.offer, "claim", b"late") == b"after"
