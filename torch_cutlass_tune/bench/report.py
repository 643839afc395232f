"""The benchmark's results as a table and as JSON."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch

from ..config.snapshot import current_settings
from ..core.decision import Decision
from ..core.problem import Gpu
from ..store import fingerprint
from .results import FORMAT
from .runner import BF16, QUACK, CaseResult

_ROW = "{:<15}{:<14}{:<17}{:<13}{:>9}{:>8}{:>8}{:>9}{:>10}{:>9}  {}"
HEADER = _ROW.format(
    "class",
    "op",
    "shape",
    "arm",
    "time us",
    "ratio",
    "spaced",
    "error",
    "compile s",
    "tuning s",
    "winner",
)


def ratio_text(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}x"


def winner_of(decision: Decision) -> str:
    return "fused" if decision.fused else decision.winner or "skipped"


def rows(result: CaseResult) -> list[str]:
    labels = [result.case.group, result.case.op, result.case.shape]
    return [
        _ROW.format(
            *(labels if i == 0 else ["", "", ""]),
            name,
            f"{arm.time_us:.1f}",
            ratio_text(result.speedup(name)),
            ratio_text(result.speedup(name, spaced=True)),
            f"{arm.error:.1e}",
            f"{arm.compile_seconds:.1f}",
            f"{arm.tuning_seconds:.1f}" if name == "ours" else "-",
            ", ".join(map(winner_of, arm.decisions)),
        ).rstrip()
        for i, (name, arm) in enumerate(result.arms.items())
    ]


def summary(results: Sequence[CaseResult], over: str = "default") -> list[dict[str, Any]]:
    """For each class and arm, its speed over that arm."""
    groups: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for result in results:
        for arm in result.arms:
            ratio, spaced = (result.speedup(arm, spaced=x, over=over) for x in (False, True))
            if arm not in ("default", BF16, over) and ratio and spaced:
                groups.setdefault((result.case.group, arm), []).append((ratio, spaced))
    return [
        {
            "class": group,
            "arm": arm,
            "cases": len(ratios),
            "geomean": statistics.geometric_mean(ratio for ratio, _ in ratios),
            "geomean_spaced": statistics.geometric_mean(spaced for _, spaced in ratios),
            "worst": min(ratio for ratio, _ in ratios),
        }
        for (group, arm), ratios in groups.items()
    ]


def summary_rows(results: Sequence[CaseResult]) -> list[str]:
    return [
        "{class:<15}{arm:<13}{geomean:.3f}x {over} (geometric mean of {cases}; "
        "spaced {geomean_spaced:.3f}x, worst {worst:.3f}x)".format(over=over, **row)
        for over in ("default", BF16, QUACK)
        for row in summary(results, over)
    ]


def as_json(results: Sequence[CaseResult], gpu: Gpu, backends: str | None) -> dict[str, Any]:
    cases = []
    for result in results:
        case = asdict(result.case)
        arms = {
            name: {"ratio": result.speedup(name), **asdict(arm)}
            for name, arm in result.arms.items()
        }
        cases.append({"class": case.pop("group"), **case, "arms": arms})
    return {
        "format": FORMAT,
        "gpu": gpu.name,
        "torch": torch.__version__,
        "toolchain": fingerprint.toolchain(gpu, current_settings()),
        "backends": backends,
        "summary": summary(results),
        "cases": cases,
    }
