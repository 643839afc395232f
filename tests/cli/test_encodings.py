import base64
import codecs
import random

import pytest
from typer.testing import CliRunner

from tests.helpers import ROOT
from tests.offline.commands import data, refusal
from torch_cutlass_tune import config
from torch_cutlass_tune.cli import app
from torch_cutlass_tune.store import record
from torch_cutlass_tune.store.bundle import Bundle
from torch_cutlass_tune.system import devices
from torch_cutlass_tune.system.documents import decode

RECORD, EXPORT = (
    ROOT / "tests" / "data" / f"{kind}_format_1.json" for kind in ("record", "export")
)

ENCODINGS = pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])


def resaved(sample, encoding, directory):
    path = directory / sample.name
    path.write_text("\ufeff" + sample.read_text(), encoding, newline="\r\n")
    return path


@ENCODINGS
def test_a_record_is_read_and_added_to_in_any_unicode_encoding(encoding, tmp_path):
    path, expected = resaved(RECORD, encoding, tmp_path), data("tune", RECORD, "--dry-run")
    assert data("tune", path, "--dry-run") == expected
    record.add(path, [])
    assert data("tune", path, "--dry-run") == expected


@ENCODINGS
def test_so_is_an_export(encoding, tmp_path):
    assert Bundle.read(resaved(EXPORT, encoding, tmp_path)) == Bundle.read(EXPORT)


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_megabytes_of_base64_are_text(encoding):
    text = f'{{"code": "{base64.b64encode(random.Random(0).randbytes(9_000_000)).decode()}"}}'
    is_same = decode(text.encode(encoding), "f") == text  # pytest would take long to show both
    assert is_same


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"PK\x03\x04\0\0", "save the sheet as CSV"),
        ('{"kind": 1}'.encode("utf-16-le"), "without a byte-order mark"),
        (codecs.BOM_UTF16_LE + b"{\0\n", "it is damaged"),
    ],
)
def test_a_file_that_is_not_text_is_refused_by_cause(content, cause, tmp_path):
    (tmp_path / "file").write_bytes(content)
    assert cause in refusal("tune", tmp_path / "file", "--dry-run")


@pytest.mark.parametrize("encoding", ["latin-1", "ascii", "cp1252"])
def test_every_command_prints_to_a_stream_of_a_narrow_encoding(encoding, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "count", lambda: 0)
    (place := tmp_path / "显卡").mkdir()
    lines = [
        ["import", EXPORT],
        ["export", place / "tuned.json"],
        ["cache"],
        ["report", "--html", place / "page.html"],
    ]
    with config.patch(cutlass_tune_cache_dir=place / "cache"):
        for line in lines:
            runner = CliRunner(charset=encoding)
            result = runner.invoke(app, list(map(str, line)), catch_exceptions=False)
            assert result.exit_code == 0, result.output
            assert rb"\u663e\u5361" in result.stdout_bytes or "显卡".encode() in result.stdout_bytes
