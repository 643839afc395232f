"""The whole way on a GPU, with each step in a new process."""

import json
import sys
import time
from pathlib import Path

import pytest

from .commands import COMMAND, in_new_process

pytestmark = pytest.mark.gpu

MODEL = Path(__file__).with_name("model.py")
SETTINGS = {
    "TORCHINDUCTOR_MAX_AUTOTUNE_GEMM_BACKENDS": "ATEN,CUTLASS",
    "TORCHINDUCTOR_CUTLASS_MAX_PROFILING_CONFIGS": 4,
}
OURS_ONLY = {"TORCHINDUCTOR_CUTLASS_TUNE_STOCK_FALLBACK": 0}


def test_record_tune_export_import_gives_the_same_kernels_for_nothing(tmp_path):
    def step(*words, on, **variables):
        variables["TORCHINDUCTOR_CACHE_DIR"] = tmp_path / on / "inductor"
        variables["TORCHINDUCTOR_CUTLASS_TUNE_CACHE_DIR"] = tmp_path / on / "cache"
        print(time.strftime("%T"), on, *words, flush=True)  # it takes minutes: `-s` shows where
        return in_new_process(*COMMAND, *words, **variables).stdout

    def run(*options, **how):
        step("run", *options, MODEL, tmp_path, **how)
        return json.loads((tmp_path / "alone.json").read_text())

    record, export = tmp_path / "gemms.json", tmp_path / "tuned.json"
    recording = run("--record", record, on="tuner", **SETTINGS)
    assert (recording["builds"], recording["timings"], recording["kernels"]) == (0, 0, [])
    step("tune", record, on="tuner", **SETTINGS)
    step("export", export, on="tuner")
    here = run(on="tuner", **SETTINGS)
    assert here["kernels"]
    assert (here["builds"], here["timings"]) == (0, 0)

    step("import", export, on="server")
    strict = {"TORCHINDUCTOR_CUTLASS_TUNE_LEVEL": 0, "TORCHINDUCTOR_CUTLASS_TUNE_ON_MISS": "error"}
    there = run(on="server", **strict)
    for fact in ("kernels", "choices", "builds", "timings"):
        assert there[fact] == here[fact]


def test_two_ddp_ranks_on_one_gpu_agree(tmp_path):
    launcher = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    words = ["run", "-m", *launcher, "--nproc-per-node", 2, MODEL, tmp_path]
    in_new_process(*COMMAND, *words, GLOO_SOCKET_IFNAME="lo", **SETTINGS | OURS_ONLY)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first["kernels"] == second["kernels"] != [], first["reasons"]
    assert first["choices"] == second["choices"]
    assert None not in dict(first["choices"]).values()
    stores = [
        sorted(path.read_text() for path in tmp_path.glob(f"{rank}/cache/decisions/*/*.json"))
        for rank in (0, 1)
    ]
    assert stores[0] == stores[1] != []


def test_tune_under_torchrun(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    shapes = [word for m in (256, 512, 1024, 2048) for word in ("--shape", f"{m}x768x768")]
    command = [sys.executable, *launcher, "--nproc-per-node", 2, *COMMAND[1:], "tune", *shapes]
    results = json.loads(in_new_process(*command, "--json", "--preset", "ci").stdout)
    assert [result["winner"] for result in results] == ["cutlass"] * 4
