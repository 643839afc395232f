"""The versioned JSON files that users keep and pass around: records and exports."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .files import write_atomically

_PREFIX = "cutlass-tune "
_USES = {"record": "cutlass-tune tune", "export": "cutlass-tune import"}


class FileError(ValueError):
    """A user's file cannot be used. The message names it, and the cause."""


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise FileError(f"{path} cannot be read: {error.strerror}") from None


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
        try:
            fields = json.loads(content)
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
