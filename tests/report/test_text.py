import pytest
from hypothesis import given
from hypothesis import strategies as st

from torch_cutlass_tune.report.text import printable


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("NVIDIA H100 <é> [b] 显卡", "NVIDIA H100 <é> [b] 显卡"),
        ("\x1b[2J\x9b0m", r"\x1b[2J\x9b0m"),
        ("one\r\ntwo\t", r"one\r\ntwo\t"),
        ("\u202eright\ud800", r"\u202eright\ud800"),
    ],
)
def test_only_what_cannot_be_printed_is_spelt_out(text, shown):
    assert printable(text) == shown


@given(st.text(st.characters()))
def test_any_text_becomes_printable_and_then_stays_as_it_is(text):
    shown = printable(text)
    assert shown.isprintable()
    assert printable(shown) == shown
