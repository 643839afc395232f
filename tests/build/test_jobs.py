import queue
import threading

from torch_cutlass_tune.build.jobs import JobQueue


def test_needed_jobs_go_first_within_the_limit_and_the_rest_can_be_dropped():
    jobs, started, go = JobQueue(), queue.Queue(), threading.Semaphore(0)
    for name in "abcde":
        jobs.add(name, lambda name=name: (started.put(name), go.acquire()), most_at_once=2)
    assert {started.get(timeout=60), started.get(timeout=60)} == {"a", "b"}
    assert started.empty()

    jobs.hurry("e")
    go.release()
    assert started.get(timeout=60) == "e"
    jobs.hurry("d")
    assert jobs.drop_unneeded() == ["c"]
    go.release(3)
    assert started.get(timeout=60) == "d"
