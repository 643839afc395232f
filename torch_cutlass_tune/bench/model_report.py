"""The models' results as a table and as JSON."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from .model_runner import ModelResult
from .report import ratio_text, winner_of

_ROW = "{:<20}{:<13}{:>9}{:>8}{:>10}{:>9}{:>11}{:>10}  {}"
HEADER = _ROW.format(
    "model", "arm", "time ms", "ratio", "tokens/s", "error", "compile s", "tuning s", "winners"
)


def rows(result: ModelResult) -> list[str]:
    lines: list[str] = []
    for name, arm in result.arms.items():
        rate, winners = result.tokens_per_second(name), Counter(map(winner_of, arm.decisions))
        line = _ROW.format(
            "" if lines else result.model.name,
            name,
            f"{arm.time_ms:.3f}",
            ratio_text(result.speedup(name)),
            "-" if rate is None else f"{rate:.0f}",
            f"{arm.error:.1e}",
            f"{arm.compile_seconds:.1f}",
            f"{arm.tuning_seconds:.1f}" if name == "ours" else "-",
            ", ".join(f"{count} {winner}" for winner, count in winners.items()),
        )
        lines.append(line.rstrip())
    return lines


def summary_rows(results: Sequence[ModelResult]) -> list[str]:
    inference = [r for r in results if r.model.work == "inference" and "ours" in r.arms]
    if not (ratios := [ratio for r in inference if (ratio := r.speedup("ours"))]):
        return []
    mean = statistics.geometric_mean(ratios)
    return [
        f"inference: ours is {mean:.3f}x the faster stock arm "
        f"(geometric mean of {len(ratios)}; worst {min(ratios):.3f}x)"
    ]


def as_json(result: ModelResult) -> dict[str, Any]:
    arms = {
        name: {
            "ratio": result.speedup(name),
            "tokens_per_second": result.tokens_per_second(name),
            **asdict(arm),
        }
        for name, arm in result.arms.items()
    }
    return {**asdict(result.model), "arms": arms}
