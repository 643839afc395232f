"""Runs our commands in this process or in a new one."""

import json
import os
import subprocess
import sys

import torch
from typer.testing import CliRunner

from tests.helpers import ROOT
from torch_cutlass_tune.cli import app

COMMAND = [sys.executable, "-m", "torch_cutlass_tune.cli"]


def invoke(*words, status=0):
    torch.compiler.reset()
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def data(*words, status=0):
    return json.loads(invoke(*words, "--json", status=status).stdout)


def refusal(*words, status=2):
    return invoke(*words, status=status).stderr


def environment(**variables):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, **{k: str(v) for k, v in variables.items()}}


def in_new_process(*command, status=0, cwd=ROOT, **variables):
    result = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == status, result.stderr[-4000:]
    return result
