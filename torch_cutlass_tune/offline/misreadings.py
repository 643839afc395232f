"""Finds the rows of a table that look valid, but may not say what their writer meant."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_SIZES = ("b", "m", "n", "k")
_TEXT_COLUMN = re.compile("comment|note|remark|desc|name|label|title|^dtype$|^op$|^bias$")
_SMALLEST_SPILL = 16  # a smaller number in an ignored column is an index or a count


@dataclass(frozen=True)
class TableRow:
    line: int
    cells: list[str]
    text: str
    """As it is in the file, with its quotation marks and its line end."""

    def cell(self, place: int) -> str:
        return self.cells[place].strip() if place < len(self.cells) else ""


def split_numbers(
    rows: Sequence[TableRow], names: Sequence[str], columns: Sequence[str | None]
) -> Iterator[tuple[TableRow, str]]:
    """Rows in which an unquoted ``8,192`` became two cells, and pushed the rest to the right.

    ``16,768,3072`` is a good row, so such a pair alone proves nothing. It takes a leading zero,
    or a number right after the sizes, where the table has none otherwise.
    """
    after = max(place for place, name in enumerate(columns) if name in ("m", "n", "k")) + 1
    pairs = [(row, _pairs(row, columns)) for row in rows]
    holds_numbers = any(row.cell(after).isdecimal() for row, found in pairs if not found)
    is_for_text = (
        after < len(columns)
        and columns[after] != "b"
        and (
            bool(_TEXT_COLUMN.search(names[after]))
            or not all(re.search(r"^[\d.,]+$", row.cell(after)) for row in rows)
        )
    )
    usual_width = max(len(columns), min((len(row.cells) for row in rows), default=0))

    for row, found in pairs:
        spill = int(row.cell(after)) if re.fullmatch(r"\d{1,9}", row.cell(after)) else 0
        is_pushed = any(map(str.strip, row.cells[len(columns) :])) or (
            spill >= _SMALLEST_SPILL
            and (len(row.cells) > usual_width or (is_for_text and not holds_numbers))
        )
        # In 128,064,256 all sizes are padded to one width.
        with_zero = [pair for pair in found if ",0" in pair and (spill or len(pair) < 7)]
        if suspects := with_zero or (found if is_pushed else []):
            whole, apart = suspects[0].replace(",", ""), suspects[0].replace(",", ", ")
            yield (
                row,
                f"{suspects[0]} looks like one number that its thousands separator has split: "
                f"write {whole}, or {apart} if these are two values",
            )


def _pairs(row: TableRow, columns: Sequence[str | None]) -> list[str]:
    """The neighbouring cells that read as one size."""
    places = (place for place, name in enumerate(columns) if name in _SIZES)
    joined = (f"{row.cell(place)},{row.cell(place + 1)}" for place in places)
    return [
        text for text in joined if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text) and text in row.text
    ]


def is_total(row: TableRow, columns: Sequence[str | None]) -> bool:
    """A spreadsheet's row of sums, by its label."""
    labels = (row.cell(place) for place, name in enumerate(columns) if name is None)
    return any(re.fullmatch(r"(grand |sub)?totals?:?", label, re.I) for label in labels)


def cut_end(rows: Sequence[TableRow], columns: Sequence[str | None]) -> tuple[bool, str] | None:
    """If the file may end in the middle of a row: whether that is likely, and the sign of it.

    A good last row may lack its line end, and any row its optional cells, so it takes two signs.
    """
    *above, last = rows
    if last.text.endswith("\n"):
        return None
    count = len(last.cells)
    usual = min(len(columns), *(len(row.cells) for row in above)) if above else len(columns)

    def is_odd(row: TableRow) -> bool:
        """A size that has lost digits is seldom a multiple of 8."""
        text = row.cell(count - 1)
        return bool(re.fullmatch(r"\d{1,9}", text)) and int(text) % 8 != 0

    ends_in_size = count <= len(columns) and columns[count - 1] in ("m", "n", "k")
    ends_oddly = ends_in_size and is_odd(last) and bool(above) and not any(map(is_odd, above))
    if count < usual and (any(columns[count:usual]) or ends_oddly):
        return True, (
            f"the file seems cut short: it ends after {count} of this row's {usual} values. "
            "If the row is complete, end it with a line break"
        )
    if ends_oddly or (above and count < usual):
        end = last.cell(count - 1)[:40]
        return False, f"the file ends in {end!r} with no line break: check that it is complete"
    return None
