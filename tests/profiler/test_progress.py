import io
import sys

import pytest

from torch_cutlass_tune.profiler.progress import progress_bar


@pytest.mark.parametrize("is_terminal", [False, True])
def test_the_bar_shows_only_on_a_terminal(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    with progress_bar("tuning mm", 2) as advance:
        advance()
    assert ("tuning mm" in stream.getvalue()) == is_terminal
