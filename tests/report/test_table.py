import pytest
from rich.cells import cell_len

from tests.report.entries import FUSED, entry_of, finalist, hostile_entries
from torch_cutlass_tune.report import table
from torch_cutlass_tune.report.summary import summarise


@pytest.mark.parametrize("width", [20, 80, 100, 120])
def test_the_table_fits_and_loses_no_word_or_digit(width):
    slow = entry_of(
        finalist("aten", 123456.7, "aten + pointwise"),
        finalist("cutlass", 98765.4, "cutlass + pointwise"),
        problem=FUSED,
        tuning_seconds=1234.5,
    )
    text = table.render(summarise([slow, entry_of()]), width)
    assert max(map(len, text.splitlines())) <= max(width, 80)
    expected = f"{FUSED} pointwise 98,765.4 123,456.7 1.25x 1,234.5 50,000 200,000"
    assert set(expected.split()) <= set(text.split())
    assert text.isascii()


def test_only_the_words_in_use_are_explained():
    assert "outdated" not in table.render(summarise([entry_of()]), 80)
    assert "another release" in table.render(summarise([entry_of(kernels="older")]), 80)


def test_text_from_a_file_is_neither_markup_nor_an_escape_sequence():
    lines = table.render(summarise(hostile_entries()), 300).splitlines()
    assert all(line.isprintable() and cell_len(line) <= 300 for line in lines)
    for line in (lines[0], lines[3]):  # the GPU and the problem
        assert r"[/bold][red] :smile: \x1b[2J" in line
