"""Reads a table of shapes as spreadsheets save it. docs/deployment.md has its columns."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..system.documents import FileError, decode
from . import misreadings
from .misreadings import TableRow
from .workloads import GROUPED, OPS, Case

MAX_SIZE = 2**24
MAX_ELEMENTS = 2**33
MAX_ROWS = 10_000

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16"}

_COLUMNS = {"batch": "b", **{name: name for name in ("b", "m", "n", "k", "op", "dtype", "bias")}}
_SWITCH = {
    **dict.fromkeys(("1", "1.0", "true", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "0.0", "false", "no", "n"), False),
}
_NUMBER = re.compile(r"[-+]?\d[\d\s,._'\u2019E+]*")
_MOST_FAULTS = 10


@dataclass(frozen=True)
class Shape:
    """``op`` is one of the benchmark's. A ``linear`` layer has M rows, K inputs and N outputs."""

    m: int
    n: int
    k: int
    b: int = 1
    op: str = "linear"
    dtype: str = "bfloat16"
    bias: bool = False

    @property
    def case(self) -> Case:
        return Case("", self.op, self.b, self.m, self.n, self.k)

    def checked(self) -> Shape:
        """``ValueError`` names what is wrong with it."""
        for name in "bmnk":
            if not 0 < (size := getattr(self, name)) <= MAX_SIZE:
                raise ValueError(f"{name.upper()} must be from 1 to {MAX_SIZE}; got {size}")
        rows = self.m if self.op == GROUPED else self.b * self.m
        largest = max(rows * self.n, rows * self.k, self.b * self.n * self.k)
        if largest > MAX_ELEMENTS:
            raise ValueError(f"a tensor may have {MAX_ELEMENTS} elements, and one has {largest}")
        if self.op not in OPS:
            raise ValueError(f"op must be one of {', '.join(OPS)}; got {self.op!r}")
        for name, multiple in zip("nk", OPS[self.op].multiples, strict=True):
            if (size := getattr(self, name)) % multiple:
                wanted = f"{name.upper()} must be a multiple of {multiple}"
                raise ValueError(f"for {self.op}, {wanted}; got {size}")
        if self.bias and self.op != "linear":
            raise ValueError(f"the bias column is for linear layers, and not for {self.op}")
        if self.b > 1 and self.op not in ("bmm", GROUPED):
            raise ValueError(
                f"only bmm and grouped have a batch: for {self.op}, multiply it into M"
            )
        return self

    def __str__(self) -> str:
        return f"{self.op} {self.case.shape} {self.dtype}{' with bias' * self.bias}"


@dataclass(frozen=True)
class Table:
    shapes: list[Shape]
    ignored_columns: list[str]
    notes: list[str]
    """On lines that may have been meant otherwise."""


def is_workbook(content: bytes) -> bool:
    return content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0"))


def read(content: bytes, origin: object, dtype: str = "bfloat16", bias: bool = False) -> Table:
    """``dtype`` and ``bias`` are for the rows that do not say. Any bad row is a ``FileError``."""
    if is_workbook(content):
        raise FileError(f"{origin} is a workbook or an archive: save the sheet as CSV")
    lines = io.StringIO(decode(content, origin), newline=None).readlines()
    start, header = _find_header(lines, origin)
    columns = header.columns
    if twice := [name for name in filter(None, columns) if columns.count(name) > 1]:
        raise FileError(f"{origin}, line {start}: there are two columns for {twice[0]}")

    rows: list[TableRow] = []
    faults: dict[int, str] = {}
    notes: dict[int, str] = {}
    for row in _rows(lines, start, header.delimiter, faults):
        if note := header.doubt_about_hash(row):
            notes[row.line] = note
        if misreadings.is_total(row, columns):
            notes[row.line] = "a row of totals is no shape, and is skipped"
        elif not header.is_comment(row) and _names(row.cells) != header.names:
            rows.append(row)
        if len(rows) > MAX_ROWS:
            raise FileError(f"{origin} has more than {MAX_ROWS} rows")

    shapes, default = [], Shape(1, 1, 1, dtype=dtype, bias=bias)
    for row in rows:
        try:
            shapes.append(_shape(columns, row.cells, header.delimiter, default))
        except ValueError as error:
            faults[row.line] = str(error)
    if header.delimiter == ",":
        for row, cause in misreadings.split_numbers(rows, header.names, columns):
            faults[row.line] = "; ".join(filter(None, [faults.get(row.line), cause]))
    if rows and (cut := misreadings.cut_end(rows, columns)):
        is_likely, sign = cut
        (faults if is_likely else notes).setdefault(rows[-1].line, sign)
    if faults or not shapes:
        raise FileError(
            "\n".join(_by_line(faults, origin, "bad rows"))
            or f"{origin} has no row below its header"
        )
    ignored = [name for name in header.names if name and name not in _COLUMNS]
    return Table(shapes, ignored, _by_line(notes, origin, "such lines"))


def _rows(
    lines: list[str], start: int, delimiter: str, faults: dict[int, str]
) -> Iterator[TableRow]:
    """Those below line ``start``. A stray quotation mark ends them, and is added to ``faults``."""
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    done = start
    try:
        for cells in reader:
            end = start + reader.line_num
            yield TableRow(done + 1, cells, "".join(lines[done:end]))
            done = end
    except csv.Error as error:
        faults[done + 1] = f"a quotation mark is out of place ({error})"


def _by_line(messages: dict[int, str], origin: object, what: str) -> list[str]:
    found = [f"{origin}, line {line}: {messages[line]}" for line in sorted(messages)]
    if more := len(found[_MOST_FAULTS:]):
        found[_MOST_FAULTS:] = [f"and {more} more {what}"]
    return found


class _Header(NamedTuple):
    delimiter: str
    names: list[str]

    @classmethod
    def of(cls, line: str) -> _Header | None:
        headers = (cls(delimiter, _names(_cells(line, delimiter))) for delimiter in ",;\t|")
        return next((header for header in headers if {*"mnk"} <= {*header.names}), None)

    @property
    def columns(self) -> list[str | None]:
        """What each column holds, or ``None`` for one that is ignored."""
        return [_COLUMNS.get(name) for name in self.names]

    @property
    def is_captioned(self) -> bool:
        """As in "Shapes: b, m, n, k"."""
        return ":" in self.names[0]

    def fits(self, line: str) -> bool:
        row = dict(zip(self.names, _cells(line, self.delimiter), strict=False))
        return all(re.search(r"\d", row.get(name, "")) for name in "mnk")

    def is_comment(self, row: TableRow) -> bool:
        """Or blank. A label may start with ``#`` too, but not with ``#`` and a space."""
        if not _is_remark(row.cells):
            return False
        return not self._hash_label(row) or bool(re.match(r"\s*#+\s", row.text))

    def doubt_about_hash(self, row: TableRow) -> str | None:
        """``#1 qkv`` is a label, but ``#qkv`` and ``# qkv`` may be labels or rows switched off."""
        label = self._hash_label(row) if _is_remark(row.cells) else None
        if label is None or re.match(r"#\d", label):
            return None
        if self.is_comment(row):
            return f"{label[:40]!r} starts a comment: to have this row read, remove the #"
        return f"{label[:40]!r} is read as a label: to skip this row, put a space after the #"

    def _hash_label(self, row: TableRow) -> str | None:
        """A remark's first text, if it is in an ignored column and the row has sizes."""
        cells = [row.cell(place) for place in range(len(self.names))]
        label = next(filter(None, cells), None)
        if label is None or self.columns[cells.index(label)] is not None:
            return None
        sizes = [_NUMBER.fullmatch(cells[self.names.index(name)]) for name in "mnk"]
        return label if all(sizes) or (any(sizes) and re.match(r"#\d", label)) else None


def _find_header(lines: list[str], origin: object) -> tuple[int, _Header]:
    """With its line number. What is above it is a title, which may name the columns too."""
    start, found = 0, None
    for number, line in enumerate(lines[:MAX_ROWS], 1):
        header = _Header.of(line)
        if found and found.is_comment(TableRow(number, _cells(line, found.delimiter), line)):
            if not found.is_captioned or not header or header.is_captioned:
                continue
        elif found and (found.fits(line) or header == found):
            break
        if header:
            start, found = number, header
    if not found:
        raise FileError(
            f"{origin} is neither a record nor a table of shapes: it needs a header such as m,n,k"
        )
    return start, found


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))


def _is_remark(cells: list[str]) -> bool:
    """Blank or a comment, which a spreadsheet's ``#REF!`` or ``####`` for a value is not."""
    filled = [cell.strip() for cell in cells if cell.strip()]
    if not filled:
        return True
    is_error = re.fullmatch(r"#([^\sa-z]+[!?]|\w/\w|N[AVD]|GETTING_DATA)", filled[0])  # any locale
    is_too_wide = len(filled) > 1 and re.fullmatch("#{3,}", filled[0])
    return filled[0].startswith("#") and not (is_error or is_too_wide)


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().strip("\ufeff#\"' ").lower() for cell in cells]


def _shape(columns: list[str | None], cells: list[str], delimiter: str, default: Shape) -> Shape:
    if "".join(cells[len(columns) :]).strip():
        raise ValueError(f"it has {len(cells)} values, and the header has {len(columns)}")
    row = {name: cell.strip() for name, cell in zip(columns, cells, strict=False) if name}
    sizes: dict[str, Any] = {name: _size(name, row.get(name, ""), delimiter) for name in "mnk"}
    batch = _size("b", row.get("b") or "1", delimiter)
    op = row.get("op", "").lower() or ("bmm" if batch > 1 else "linear")

    dtype = row.get("dtype", "").lower().removeprefix("torch.") or default.dtype
    if (dtype := DTYPES.get(dtype, dtype)) not in DTYPES.values():
        raise ValueError(f"dtype must be bf16 or fp16; got {row['dtype']!r}")
    bias = _SWITCH.get(row["bias"].lower()) if row.get("bias") else default.bias and op == "linear"
    if bias is None:
        raise ValueError(f"bias must be 1 or 0, true or false, yes or no; got {row['bias']!r}")
    return replace(default, b=batch, op=op, dtype=dtype, bias=bias, **sizes).checked()


def _size(name: str, text: str, delimiter: str) -> int:
    if not text:
        raise ValueError(f"{name.upper()} is missing")
    # Between commas, a comma in a number is not the decimal mark.
    if re.fullmatch(r"\d{1,3}[.,]000", text) and not (delimiter == "," and "," in text):
        raise ValueError(f"{name.upper()} is {text!r}, which has two readings: write plain digits")
    if re.fullmatch(r"[1-9]\d{0,2}([\s,._'\u2019])\d{3}(\1\d{3}){0,5}", text):
        return int(re.sub(r"\D", "", text))
    if whole := re.fullmatch(r"\+?(\d{1,30})([.,]0{1,2})?", text):
        return int(whole[1])
    raise ValueError(
        f"{name.upper()} must be a whole number from 1 to {MAX_SIZE}; got {text[:40]!r}"
    )
