"""``cutlass-tune cache``."""

import contextlib
import json
import math
from collections.abc import Iterable
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from ..build import cache
from ..offline import inventory, pruning
from ..report import words
from ..report.words import counted
from ..store import bundle
from . import arguments
from .arguments import fail, say

app = typer.Typer(help="List or prune the cache. Without a command, it lists.")

_DAY_S = 24 * 3600
_ROW = "{written:.10}  {gpu}  {problem}: {winner}, of {candidates} at level {level}{remark}"
_OTHER_RELEASE = (
    "Level 0 serves a decision about another release's kernels if this release still offers its "
    "winner, which is built and checked at first use."
)


@app.callback(invoke_without_command=True)
def _main(context: typer.Context, as_json: arguments.Json = False) -> None:
    if context.invoked_subcommand is None:
        list_(as_json)
    elif as_json:
        fail(f"--json goes after {context.invoked_subcommand}")


@app.command("list")
def list_(as_json: arguments.Json = False) -> None:
    """Show the stored decisions, and what the binaries take."""
    directory = _directory()
    found = inventory.of_decisions(directory)
    rows = sorted(map(_row, found.stored), key=lambda r: (r["gpu"], r["problem"], r["written"]))
    beside = inventory.files_in(cache.directory(directory))
    binaries = [path for path in beside if path.suffix in pruning.BINARY_SUFFIXES]
    files = [*(one.path for one in found.stored), *(Path(one.file) for one in found.left_out)]
    size = _size([*files, *binaries])
    if as_json:
        facts = {
            "directory": str(directory),
            "decisions": rows,
            "unreadable": len(found.left_out),
            "left_out": list(map(asdict, found.left_out)),
            "binaries": len(binaries),
            "bytes": size,
        }
        typer.echo(json.dumps(facts, indent=1))
        return
    for row in rows:
        say(_ROW.format(**row, remark="" if row["current"] else " (another release's kernels)"))
    say(f"{directory}: {_amounts(len(rows), len(binaries))}, {size / 1e6:.1f} MB")
    if not all(row["current"] for row in rows):
        say(_OTHER_RELEASE)
    for line in words.left_out(found.left_out):
        say(line)


@app.command()
def prune(
    older_than: Annotated[
        float | None,
        typer.Option(metavar="DAYS", help="Also the decisions that were written before then."),
    ] = None,
    other_releases: Annotated[
        bool,
        typer.Option(
            "--other-releases", help="Also the decisions about another release's kernels."
        ),
    ] = False,
    binaries: Annotated[
        bool | None,
        typer.Option(
            "--binaries/--no-binaries",
            help="Also all kernels that no remaining decision needs, `build`'s included; or no "
            "kernel at all. With neither, only damaged ones and those of --older-than's decisions.",
        ),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count what would go.")] = False,
    as_json: arguments.Json = False,
) -> None:
    """Remove what no one can use: damaged decisions and kernels, and abandoned partial files."""
    if older_than is not None and not older_than >= 0:
        fail(f"--older-than must be a number of days, 0 or more; got {older_than}")
    max_age_s = math.inf if older_than is None else older_than * _DAY_S
    waste = pruning.find(_directory(), max_age_s, other_releases=other_releases, binaries=binaries)
    size = _size(waste.paths)
    try:
        if not dry_run:
            pruning.remove(waste)
    except OSError as error:
        fail(f"{error.filename} cannot be removed: {error.strerror}", status=1)
    counts = {"decisions": len(waste.decisions), "binaries": len(waste.binaries)}
    if as_json:
        facts = {"bytes": size, "removed": not dry_run, "left_out": list(map(asdict, waste.unread))}
        typer.echo(json.dumps(counts | facts, indent=1))
    else:
        what = _amounts(**counts)
        say(f"{'Would remove' if dry_run else 'Removed'} {what}, {size / 1e6:.1f} MB")
        for line in words.left_out(waste.unread, "not read, and kept with all undamaged kernels"):
            say(line)


def _amounts(decisions: int, binaries: int) -> str:
    return f"{counted(decisions, 'decision')} and {counted(binaries, 'kernel')}"


def _directory() -> Path:
    directory = arguments.settings().cache_dir
    try:
        next(directory.iterdir(), None)
    except FileNotFoundError:
        pass
    except OSError as error:
        fail(f"{directory} cannot be read: {error.strerror}", status=1)
    return directory


def _row(stored: inventory.Stored) -> dict[str, Any]:
    entry, decision = stored.entry, stored.entry.decision
    return {
        "problem": str(decision.problem),
        "gpu": entry.key.gpu,
        "sms": entry.key.sms,
        "winner": decision.winner,
        "choice": decision.choice,
        "candidates": len(decision.measured),
        "level": entry.conditions.search.level,
        "current": bundle.is_current(entry),
        "written": datetime.fromtimestamp(stored.written, UTC).isoformat(timespec="seconds"),
        "file": str(stored.path),
    }


def _size(paths: Iterable[Path]) -> int:
    total = 0
    for path in paths:
        with contextlib.suppress(OSError):
            total += path.stat().st_size
    return total
