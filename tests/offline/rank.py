"""One rank on the CPU, with a disk of its own. Each rank sees other times, so alone they differ.

``python -m tests.offline.rank tune ...`` runs the command, and ``... compile M...`` a gloo job.
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

import torch_cutlass_tune as tune
from tests.lowering.stand_in import StandIn
from tests.search.replay import recorded
from torch_cutlass_tune.cli import app
from torch_cutlass_tune.offline import batch

RANK = int(os.environ["RANK"])
HOME = Path(os.environ["HOMES"], str(RANK))


def set_up():
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(HOME / "inductor")
    torch.set_num_threads(1)
    tune.enable()
    tune.config.cutlass_tune_cache_dir = HOME / "cache"
    tune.config.cutlass_max_profiling_configs = 4
    torch._inductor.config.max_autotune_gemm_backends = "CUTLASS"
    torch._inductor.config.shape_padding = False
    stand_in = StandIn(pytest.MonkeyPatch())
    times = sorted(next(iter(recorded("random_cute")[1].values())).values())
    stand_in.time_of = lambda c: random.Random(f"{RANK}{c}").choice(times)
    if os.environ.get("DIES") == str(RANK):
        stand_in.worker.before = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    return stand_in


def start_together():
    """So that no rank has done all the work while another is still importing."""
    HOME.mkdir(parents=True, exist_ok=True)
    work, has_started = batch._do, []

    def do(*arguments):
        (HOME / "claimed").touch()
        while not has_started and len([*HOME.parent.glob("*/claimed")]) < int(
            os.environ["WORLD_SIZE"]
        ):
            time.sleep(0.05)
        has_started.append(True)
        return work(*arguments)

    batch._do = do


def compile_in_a_job(stand_in, sizes):
    launched = {}
    for m in sizes:
        torch.compiler.reset()
        a, b = torch.ones(m, 256).bfloat16(), torch.ones(256, 256).bfloat16()
        compiled = torch.compile(lambda a, b: a @ b, mode="max-autotune-no-cudagraphs")
        compiled(a, b)
        (launched[m],) = map(str, stand_in.launches_of(lambda: compiled(a, b)))  # noqa: B023
    facts = {"timings": tune.stats().timings, "hits": counters["inductor"]["fxgraph_cache_hit"]}
    print(json.dumps({"launched": launched, **facts}))


if __name__ == "__main__":
    stand_in = set_up()
    if sys.argv[1] == "tune":
        start_together()
        app()
    if "ALONE" not in os.environ:
        dist.init_process_group("gloo")
    compile_in_a_job(stand_in, map(int, sys.argv[2:]))
