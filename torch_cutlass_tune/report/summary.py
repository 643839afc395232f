"""The figures that every form of the report shows, and their JSON. docs/report.md defines them."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ..core.decision import Finalist
from ..offline.inventory import LeftOut
from ..search.verdict import fastest, without_graphs
from ..store import Entry
from ..store.bundle import is_current
from .labels import distinctions
from .swizzles import SwizzleEffect, swizzle_effects

FORMAT = 1


@dataclass(frozen=True)
class Row:
    """One entry. A figure that is not known is ``None``."""

    number: int
    entry: Entry
    distinctions: tuple[str, ...]
    outdated: bool
    """Whether it was timed with another release's kernels."""
    winner: Finalist
    library: Finalist | None
    tuning_seconds: float | None
    swizzle_effects: tuple[SwizzleEffect, ...]

    @property
    def speedup(self) -> float | None:
        return self.library.time_us / self.winner.time_us if self.library else None

    @property
    def saved_us(self) -> float | None:
        return self.library.time_us - self.winner.time_us if self.library else None

    @property
    def never_repaid(self) -> bool:
        return self.saved_us is not None and self.saved_us <= 0

    @property
    def calls_to_repay(self) -> int | None:
        if self.never_repaid or self.saved_us is None or self.tuning_seconds is None:
            return None
        calls = self.tuning_seconds * 1e6 / self.saved_us
        return max(1, math.ceil(calls)) if math.isfinite(calls) else None

    @property
    def needs_cuda_graphs(self) -> bool:
        """Whether the library is served instead where each launch is made from Python."""
        return without_graphs(self.entry.decision).choice != self.winner.name


def summarise(entries: Iterable[Entry]) -> list[Row]:
    """By GPU, then by problem. Those of another release come last."""
    ordered = sorted(entries, key=_order)
    return [
        _row(number, entry, phrases)
        for number, (entry, phrases) in enumerate(
            zip(ordered, distinctions(ordered), strict=True), 1
        )
    ]


def by_gpu(rows: Sequence[Row]) -> list[list[Row]]:
    groups = itertools.groupby(rows, lambda row: (row.entry.key.gpu, row.entry.key.sms))
    return [list(group) for _, group in groups]


def to_json(rows: Sequence[Row], left_out: Sequence[LeftOut] = ()) -> str:
    fields = {"format": FORMAT, "decisions": [_fields(row) for row in rows]}
    text = json.dumps(fields | ({"left_out": list(map(asdict, left_out))} if left_out else {}))
    # JSON has no infinity, which a time limit or an alpha may be.
    return json.dumps(json.loads(text, parse_constant=str), indent=1)


def _order(entry: Entry) -> tuple[object, ...]:
    key, problem = entry.key, entry.key.problem
    sizes = (problem.batch, problem.m, problem.n, problem.k)
    rest = (str(problem), repr(problem), len(entry.decision.measured), repr(entry.conditions))
    return (key.gpu, key.sms, not is_current(entry), problem.op, problem.dtype, sizes, rest)


def _row(number: int, entry: Entry, phrases: tuple[str, ...]) -> Row:
    decision = entry.decision
    winner = next(f for f in decision.finalists if f.name == decision.choice)
    return Row(
        number,
        entry,
        phrases,
        not is_current(entry),
        winner,
        winner if winner.backend == "aten" else _incumbent(decision.finalists),
        decision.tuning_seconds or None,
        swizzle_effects(decision.measured),
    )


def _incumbent(finalists: Sequence[Finalist]) -> Finalist | None:
    """The library's choice that the verdict had to beat, so that the ratio is the reason's."""
    library = [finalist for finalist in finalists if finalist.backend == "aten"]
    return fastest(library) if library else None


def _fields(row: Row) -> dict[str, Any]:
    key, decision = row.entry.key, row.entry.decision
    return {
        "number": row.number,
        "name": str(key.problem),
        "distinctions": row.distinctions,
        "gpu": key.gpu,
        "sms": key.sms,
        "outdated": row.outdated,
        "winner": row.winner.backend,
        "choice": row.winner.name,
        "reason": decision.reason,
        "needs_cuda_graphs": row.needs_cuda_graphs,
        "time_us": row.winner.time_us,
        "library_us": row.library.time_us if row.library else None,
        "speedup": row.speedup,
        "tuning_seconds": row.tuning_seconds,
        "calls_to_repay": row.calls_to_repay,
        "never_repaid": row.never_repaid,
        "swizzle_effects": [asdict(effect) for effect in row.swizzle_effects],
        "problem": asdict(key.problem),
        "conditions": asdict(row.entry.conditions),
        "finalists": [asdict(finalist) for finalist in decision.finalists],
        "measured": [asdict(measurement) for measurement in decision.measured],
        "failures": [asdict(failure) for failure in decision.failures],
    }
