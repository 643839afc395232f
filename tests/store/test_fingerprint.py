"""Which edits to the package void a stored decision, and a built kernel."""

import ast
import re
import shutil
from dataclasses import replace

import pytest

from tests.helpers import ROOT
from torch_cutlass_tune.build import cache
from torch_cutlass_tune.kernels.cute.persistent.kernel import PersistentKernel
from torch_cutlass_tune.store import fingerprint

LOOP = "kernels/cute/csrc/common/main_loop.cuh"
SOURCE = PersistentKernel("bf16", "tn", 128, 128, 64, 1, 1, "pingpong", 6, "none").source()


def hashes(root, monkeypatch):
    monkeypatch.setattr(fingerprint, "_ROOT", root)
    return {
        "kernels": fingerprint.kernels.__wrapped__(),
        "tuner": fingerprint.tuner.__wrapped__(),
        "binary": cache.source_key(replace(SOURCE, include_dir=root / "kernels/cute/csrc")),
    }


def test_all_but_docstrings_and_comments_is_hashed():
    for path in (ROOT / "torch_cutlass_tune").rglob("*.py"):
        text = path.read_text("utf-8")
        tree, kept = ast.parse(text), re.sub(r"\s", "", fingerprint.python_code(text))
        statements = {id(x.value) for x in ast.walk(tree) if isinstance(x, ast.Expr)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Name):
                assert node.id in kept, path
            elif isinstance(getattr(node, "value", None), str) and id(node) not in statements:
                words = re.findall(r"(?<!\S)[a-z]{4,}", node.value)
                assert all(word in kept for word in words), (path, node.lineno)


@pytest.mark.parametrize(
    ("file", "old", "new", "changed"),
    [
        (LOOP, "// Issues the MMAs", "\n// A new line.\n// Starts the MMAs", set()),
        ("kernels/cost.py", '"""Predicts', '# A comment.\n"""Guesses', set()),
        ("search/explore.py", "\n\n\ndef ", "\n\n\n\n# A comment.\ndef ", set()),
        ("cli/bench.py", "Only these classes", "Just these classes", set()),
        ("report/words.py", "\ndef ", "\nNEW = 1\ndef ", set()),
        (LOOP, "block > 0", "block > 1", {"kernels", "binary"}),
        ("kernels/cost.py", "max(0.0, 1 -", "max(0, 1 -", {"kernels"}),
        ("search/geometry.py", "_WIDE = 192", "_WIDE = 128", {"tuner"}),
    ],
)
def test_only_an_edit_that_can_matter_changes_a_hash(
    tmp_path, monkeypatch, file, old, new, changed
):
    package, copy = ROOT / "torch_cutlass_tune", tmp_path / "copy"
    shutil.copytree(package, copy, ignore=shutil.ignore_patterns("__pycache__"))
    text = (copy / file).read_text("utf-8")
    assert old in text
    (copy / file).write_text(text.replace(old, new), "utf-8")
    before, after = hashes(package, monkeypatch), hashes(copy, monkeypatch)
    assert {name for name in before if before[name] != after[name]} == changed
