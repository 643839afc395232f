"""Reads a table of shapes as spreadsheets save it. docs/deployment.md has its columns."""

from __future__ import annotations

import csv
import io
import json
import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..bench.workloads import OPS, Case
from ..documents import FileError

MAX_SIZE = 2**24
MAX_ELEMENTS = 2**33
MAX_ROWS = 10_000

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16"}

_COLUMNS = {"batch": "b", **{name: name for name in ("b", "m", "n", "k", "op", "dtype", "bias")}}
_SWITCH = {
    **dict.fromkeys(("1", "1.0", "true", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "0.0", "false", "no", "n"), False),
}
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
        largest = self.b * max(self.m * self.n, self.m * self.k, self.n * self.k)
        if largest > MAX_ELEMENTS:
            raise ValueError(f"a tensor may have {MAX_ELEMENTS} elements, and one has {largest}")
        if self.op not in OPS:
            raise ValueError(f"op must be one of {', '.join(OPS)}; got {self.op!r}")
        if self.bias and self.op != "linear":
            raise ValueError(f"the bias column is for linear layers, and not for {self.op}")
        if self.b > 1 and self.op != "bmm":
            raise ValueError(f"only bmm has a batch: for {self.op}, multiply it into M")
        return self

    def __str__(self) -> str:
        return f"{self.op} {self.case.shape} {self.dtype}{' with bias' * self.bias}"


@dataclass(frozen=True)
class Table:
    shapes: list[Shape]
    ignored_columns: list[str]


def read(content: bytes, origin: object, dtype: str = "bfloat16", bias: bool = False) -> Table:
    """``dtype`` and ``bias`` are for the rows that do not say. Any bad row is a ``FileError``."""
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise FileError(f"{origin} is a workbook or an archive: save the sheet as CSV")
    text = content.decode(json.detect_encoding(content), "replace")  # by its byte-order mark
    lines = io.StringIO(text, newline=None).readlines()
    start, (delimiter, header) = _find_header(lines, origin)
    columns = [_COLUMNS.get(name) for name in header]
    if twice := [name for name in filter(None, columns) if columns.count(name) > 1]:
        raise FileError(f"{origin}, line {start}: there are two columns for {twice[0]}")

    shapes, faults, line = [], [], start + 1
    rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    default = Shape(1, 1, 1, dtype=dtype, bias=bias)
    try:
        for cells in rows:
            try:
                if not _is_remark(cells) and _names(cells) != header:
                    shapes.append(_shape(columns, cells, delimiter, default))
            except ValueError as error:
                faults.append(f"{origin}, line {line}: {error}")
            if len(shapes) + len(faults) > MAX_ROWS:
                raise FileError(f"{origin} has more than {MAX_ROWS} rows")
            line = start + rows.line_num + 1
    except csv.Error as error:
        faults.append(f"{origin}, line {line}: a quotation mark is out of place ({error})")
    if more := len(faults[_MOST_FAULTS:]):
        faults[_MOST_FAULTS:] = [f"and {more} more bad rows"]
    if faults or not shapes:
        raise FileError("\n".join(faults) or f"{origin} has no row below its header")
    return Table(shapes, [name for name in header if name and name not in _COLUMNS])


class _Header(NamedTuple):
    delimiter: str
    names: list[str]

    @classmethod
    def of(cls, line: str) -> _Header | None:
        headers = (cls(delimiter, _names(_cells(line, delimiter))) for delimiter in ",;\t|")
        return next((header for header in headers if {*"mnk"} <= {*header.names}), None)

    @property
    def is_captioned(self) -> bool:
        """As in "Shapes: b, m, n, k"."""
        return ":" in self.names[0]

    def fits(self, line: str) -> bool:
        row = dict(zip(self.names, _cells(line, self.delimiter), strict=False))
        return all(re.search(r"\d", row.get(name, "")) for name in "mnk")


def _find_header(lines: list[str], origin: object) -> tuple[int, _Header]:
    """With its line number. What is above it is a title, which may name the columns too."""
    start, found = 0, None
    for number, line in enumerate(lines[:MAX_ROWS], 1):
        header = _Header.of(line)
        if found and _is_remark(_cells(line, found.delimiter)):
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
