"""Reads users' files as text, and the versioned JSON that they pass around: records and exports."""

from __future__ import annotations

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import charset_normalizer

from .files import write_atomically

_PREFIX = "cutlass-tune "
_USES = {"record": "cutlass-tune tune", "export": "cutlass-tune import"}
# With more to choose from, a table of 20 bytes passes for Chinese. Latin-1 takes any bytes, so
# labels in another code page are garbled, but the sizes beside them are read.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]


class FileError(ValueError):
    """A user's file cannot be used. The message names it, and the cause."""


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise FileError(f"{path} cannot be read: {error.strerror}") from None


def decode(content: bytes, origin: object) -> str:
    """The text of any file that a user gives us: a table, a record, an export or a preset."""
    # Digits and base64 resemble no language, so the text's looks get no say: one character is
    # sampled, and no encoding is rejected for it. Valid UTF-8 is then always read as UTF-8.
    match = charset_normalizer.from_bytes(
        content,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=_ENCODINGS,
        preemptive_behaviour=False,
    ).best()
    if match is None or "\0" in (text := str(match)):
        raise FileError(
            f"{origin} holds NUL bytes: it is damaged, is not text, or is UTF-16 without a "
            "byte-order mark. Save it as UTF-8"
        )
    return text


@dataclass(frozen=True)
class Kind:
    name: str
    format: int

    def dumps(self, **fields: object) -> bytes:
        head = {"kind": _PREFIX + self.name, "format": self.format}
        return json.dumps(head | fields, indent=1).encode() + b"\n"

    def loads(self, content: bytes, origin: object) -> dict[str, Any]:
        """Its fields, of which only the kind and the format have been checked."""
        is_not = f"{origin} is not a cutlass-tune {self.name}"
        text = decode(content, origin)
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise FileError(f"{is_not}, or is damaged: it is not JSON ({error})") from None
        kind = fields.get("kind") if isinstance(fields, dict) else None
        if kind != _PREFIX + self.name:
            for other, command in _USES.items():
                if kind == _PREFIX + other:
                    raise FileError(f"{is_not}: it is the {other} that `{command}` takes")
            raise FileError(is_not)
        number = fields.get("format")
        if type(number) is not int or number < 1:
            raise FileError(f"{origin} is damaged: its format is {number!r}")
        if number > self.format:
            raise FileError(
                f"{origin} has format {number}, and this release reads up to {self.format}: "
                "upgrade torch-cutlass-tune"
            )
        return fields

    def write(self, path: Path, content: bytes) -> None:
        """It replaces only a file of its own kind, so that a mistyped name loses nothing."""
        try:
            if path.exists() and not path.is_file():
                raise FileError(f"{path} is not a regular file")
            if path.exists() and (present := path.read_bytes()):
                try:
                    self.loads(present, path)
                except FileError as error:
                    raise FileError(f"{error}. It is left as it is: name another file") from None
            write_atomically(Path(os.path.realpath(path)), content)
        except OSError as error:
            raise FileError(f"{path} cannot be written: {error.strerror}") from None
