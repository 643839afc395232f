import io
import sys

import pytest

from torch_cutlass_tune.profiler import progress


@pytest.mark.parametrize("is_terminal", [False, True])
def test_the_bar_shows_only_on_a_terminal(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    with progress.bar(lambda: 3), progress.bar(lambda: 1):
        progress.advance("tuning mm")
    shown = stream.getvalue()
    assert ("tuning mm" in shown) == ("25%" in shown) == ("-:--:--" in shown) == is_terminal
