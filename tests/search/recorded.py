from torch_cutlass_tune.decision import Failure


class RecordedBench:
    """A bench that looks its times up. A time of None is a failure to launch."""

    def __init__(self, time_of, final_time_of=None, wrong=()):
        self.time_of, self.final_time_of, self.wrong = time_of, final_time_of or time_of, wrong
        self.failures, self.timed, self.checked = [], set(), []

    def screen(self, contestants):
        times = {contestant: self.time_of(contestant) for contestant in contestants}
        self.failures += [Failure(str(c), "launch", "refused") for c in times if times[c] is None]
        self.timed |= {c for c in times if times[c] is not None}
        return {c: time for c, time in times.items() if time is not None}

    def is_correct(self, candidate):
        self.checked.append(candidate)
        if candidate in self.wrong:
            self.failures.append(Failure(str(candidate), "wrong_result", "differs"))
        return candidate not in self.wrong

    def final(self, contestants):
        self.timed |= set(contestants)
        return {c: (self.final_time_of(c), self.final_time_of(c) + 2) for c in contestants}
