"""The phrases that the table, the plots and the page share. All are printable."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ..offline.inventory import LeftOut
from .summary import Row
from .text import clipped, printable

NOTHING = "No decisions are stored. Tune a model first, or import an export."

OUTDATED = "outdated"
UNKNOWN = "unknown"

_LINE = 200  # characters; only a damaged file has a longer name


def gpu(row: Row) -> str:
    return f"{clipped(row.entry.key.gpu, _LINE)}, {clipped(row.entry.key.sms, 9)} SMs"


def problem(row: Row) -> str:
    return clipped(row.entry.key.problem, _LINE)


def notes(row: Row) -> list[str]:
    """What a reader must know beside the problem's name."""
    failures = len(row.entry.decision.failures)
    return [
        *[OUTDATED] * row.outdated,
        *(clipped(phrase, _LINE) for phrase in row.distinctions),
        *["aten without CUDA graphs"] * row.needs_cuda_graphs,
        *[f"{failures} failed"] * bool(failures),
    ]


def winner(row: Row) -> str:
    """An alternative to a fused kernel goes by its name, lest it be taken for that kernel."""
    name, backend = row.winner.name, row.winner.backend
    return name if name == f"{backend} + pointwise" else backend


def figure(value: float | None, decimals: int = 1, unit: str = "") -> str:
    if value is None:
        return UNKNOWN
    return f"{value:,.{decimals}f}{unit}" if abs(value) < 1e9 else f"{value:.1e}{unit}"


def calls(row: Row) -> str:
    """To two digits: the saving is a small difference of two noisy times."""
    if row.never_repaid:
        return "never"
    if row.calls_to_repay is None:
        return UNKNOWN
    return figure(float(f"{row.calls_to_repay:.2g}"), 0)


def cells(row: Row) -> dict[str, str]:
    """The figures of a row, by their headings."""
    return {
        "winner us": figure(row.winner.time_us),
        "ATen us": figure(row.library.time_us) if row.library else "-",
        "speedup": figure(row.speedup, 2, "x"),
        "tuning s": figure(row.tuning_seconds),
        "calls to repay": calls(row),
    }


def totals(rows: Sequence[Row]) -> str:
    wins = Counter(row.winner.backend for row in rows)
    text = f"{counted(len(rows), 'decision')}: "
    text += ", ".join(f"{backend} won {count}" for backend, count in wins.most_common())
    if known := [row.tuning_seconds for row in rows if row.tuning_seconds]:
        some = f" for the {len(known)} that recorded it" if len(known) < len(rows) else ""
        text += f". Tuning took {figure(sum(known))} s{some}"
    return f"{text}."


def footnotes(rows: Sequence[Row]) -> list[str]:
    """Explains only the words that these rows use."""
    applies = {
        f"{OUTDATED}: timed with another release's kernels. Level 0 serves its winner if this "
        "release still offers it.": any(row.outdated for row in rows),
        f"{UNKNOWN} speedup: ATen was not in the contest.": any(
            row.library is None for row in rows
        ),
        f"{UNKNOWN} tuning: the decision does not record how long it took.": any(
            row.tuning_seconds is None for row in rows
        ),
        "never: the library won, so no call saves anything.": any(row.never_repaid for row in rows),
        "+ pointwise: our fused kernel lost, so Inductor runs the work after the GEMM.": any(
            winner(row).endswith("+ pointwise") for row in rows
        ),
    }
    return [text for text in applies if applies[text]]


def why_no_swizzle_effects(rows: Sequence[Row]) -> str:
    timed = {m.swizzle for row in rows for m in row.entry.decision.measured}
    if len(timed) == 1:
        return f"Only swizzle {timed.pop()} was timed"
    return "No kernel was timed with more than one swizzle"


def left_out(files: Sequence[LeftOut], fate: str = "left out") -> list[str]:
    """A line that counts them, and one for each."""
    kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(f.kind for f in files).items())
    named = [f"{printable(f.file)}: {f.kind}: {clipped(f.cause, _LINE)}" for f in files]
    return [f"{counted(len(files), 'decision')} {fate} ({kinds})", *named] if files else []


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
