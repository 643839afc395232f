import queue
import threading

import pytest

from torch_cutlass_tune.build.jobs import JobQueue, Urgency


class Jobs(JobQueue):
    """Jobs that run until they are let go."""

    def __init__(self):
        super().__init__()
        self.started, self.go = queue.Queue(), threading.Semaphore(0)

    def add_all(self, names, most_at_once, urgency):
        for name in names:
            self.add(
                name, lambda n=name: (self.started.put(n), self.go.acquire()), most_at_once, urgency
            )

    def next(self, count=1):
        return {self.started.get(timeout=60) for _ in range(count)}


@pytest.fixture
def jobs():
    yield (jobs := Jobs())
    jobs.go.release(100)


def test_needed_jobs_go_first_within_the_limit_and_the_rest_can_be_dropped(jobs):
    jobs.add_all("abcde", 2, Urgency.LIKELY)
    assert jobs.next(2) == {"a", "b"}
    jobs.hurry("e", Urgency.NEEDED)
    jobs.go.release()
    assert jobs.next() == {"e"}
    jobs.hurry("d", Urgency.NEEDED)
    assert jobs.drop_unneeded() == ["c"]
    jobs.go.release()
    assert jobs.next() == {"d"}
