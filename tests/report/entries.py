"""Made-up entries, and a way to report on them."""

import json
from dataclasses import replace

from typer.testing import CliRunner

from tests.helpers import H100, ROOT
from torch_cutlass_tune import store
from torch_cutlass_tune.cli import app
from torch_cutlass_tune.core.decision import Decision, Failure, Finalist, Measurement
from torch_cutlass_tune.core.problem import Problem
from torch_cutlass_tune.core.settings import Search
from torch_cutlass_tune.search.verdict import verdict
from torch_cutlass_tune.store import fingerprint

LAYER = Problem.linear(512, 4096, 1024)
FUSED = store.read(ROOT / "tests/data/decision_format_4.json").key.problem

HOSTILE = (
    "<script>alert(1)</script></text></svg><img src=x onerror=alert(1)>\"'&amp;"
    " $\\nosuch{$ {{ 7*7 }} [/bold][red] :smile: \x1b[2J\x9b\r\n\u202e\ud800\0 显卡"
)


def timed(time_us, kernel="kernel", swizzle=2, phase="ranked", raster="along_m"):
    return Measurement("cute", kernel, swizzle, raster, time_us, phase)


def finalist(backend, time_us, name=None, **more):
    return Finalist(backend, name or f"{backend} mm", time_us, time_us + 2, **more)


def entry_of(*finalists, problem=LAYER, gpu=H100.name, search=None, kernels=None, **changes):
    """By default ours takes 40 us against ATen's 50, and was found in 2 s."""
    finalists = finalists or (finalist("aten", 50), finalist("cutlass", 40))
    winner, reason = verdict(finalists)
    decision = Decision(
        problem,
        winner.backend,
        "tuned",
        reason,
        choice=winner.name,
        measured=(timed(39), timed(45, "other", phase="probe")),
        finalists=finalists,
        tuning_seconds=2.0,
    )
    conditions = store.Conditions(
        kernels or fingerprint.kernels(),
        "tuner",
        "nvrtc 13.0",
        "2.11",
        search or Search(),
        "rivals",
    )
    return store.Entry(store.Key(problem, gpu, H100.sms), conditions, replace(decision, **changes))


def hostile_entries(text=HOSTILE):
    """With ``text`` in every field that is shown."""
    return [
        entry_of(
            finalist("aten", 50, f"aten {text}"),
            finalist("cutlass", 40, text),
            problem=replace(LAYER, op=text),
            gpu=text,
            search=Search(allow_regex=regex),
            reason=text,
            measured=(timed(39, text), timed(41, text, 4)),
            failures=(Failure(text, "crash", text),),
        )
        for regex in (None, text)
    ]


def report(*arguments):
    line = ["report", *map(str, arguments)]
    return CliRunner().invoke(app, line, env={"COLUMNS": "100"}, catch_exceptions=False)


def strict_json(text):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)
