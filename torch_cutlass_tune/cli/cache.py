"""``cutlass-tune cache``."""

import contextlib
import json
import math
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import store
from ..build import cache
from ..offline import pruning
from ..report.words import counted
from ..store import bundle
from . import arguments
from .arguments import fail, say

app = typer.Typer(help="List or prune the cache. Without a command, it lists.")

_DAY_S = 24 * 3600
_ROW = "{written:.10}  {gpu}  {problem}: {winner}, of {candidates} at level {level}{remark}"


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
    files = store.files(directory)
    rows = [_row(entry, path) for path in files if (entry := store.read(path))]
    rows.sort(key=lambda row: (row["gpu"], row["problem"], row["written"]))
    binaries = [p for p in cache.directory(directory).glob("*") if p.suffix in (".cubin", ".so")]
    unreadable, size = len(files) - len(rows), _size([*files, *binaries])
    if as_json:
        facts = {"unreadable": unreadable, "binaries": len(binaries), "bytes": size}
        typer.echo(json.dumps({"directory": str(directory), "decisions": rows, **facts}, indent=1))
        return
    for row in rows:
        say(_ROW.format(**row, remark="" if row["current"] else " (another release's kernels)"))
    say(
        f"{directory}: {_amounts(len(rows), len(binaries))}, {size / 1e6:.1f} MB"
        + f"; {unreadable} files are damaged or of a later format" * bool(unreadable)
    )


@app.command()
def prune(
    older_than: Annotated[
        float | None,
        typer.Option(metavar="DAYS", help="Also the decisions that were written before then."),
    ] = None,
    binaries: Annotated[
        bool,
        typer.Option(help="Also the kernels that no remaining decision needs, `build`'s included."),
    ] = True,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count what would go.")] = False,
    as_json: arguments.Json = False,
) -> None:
    """Remove the decisions that are damaged or about another release's kernels."""
    if older_than is not None and not older_than >= 0:
        fail(f"--older-than must be a number of days, 0 or more; got {older_than}")
    max_age_s = math.inf if older_than is None else older_than * _DAY_S
    waste = pruning.find(_directory(), max_age_s, unused_binaries=binaries)
    size = _size(waste.paths)
    try:
        if not dry_run:
            pruning.remove(waste)
    except OSError as error:
        fail(f"{error.filename} cannot be removed: {error.strerror}", status=1)
    counts = {"decisions": len(waste.decisions), "binaries": len(waste.binaries)}
    if as_json:
        typer.echo(json.dumps({**counts, "bytes": size, "removed": not dry_run}, indent=1))
    else:
        what = _amounts(**counts)
        say(f"{'Would remove' if dry_run else 'Removed'} {what}, {size / 1e6:.1f} MB")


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


def _row(entry: store.Entry, path: Path) -> dict[str, Any]:
    decision = entry.decision
    return {
        "problem": str(decision.problem),
        "gpu": entry.key.gpu,
        "sms": entry.key.sms,
        "winner": decision.winner,
        "choice": decision.choice,
        "candidates": len(decision.measured),
        "level": entry.conditions.search.level,
        "current": bundle.is_current(entry),
        "written": datetime.fromtimestamp(path.stat().st_mtime, UTC).isoformat(timespec="seconds"),
        "file": str(path),
    }


def _size(paths: Iterable[Path]) -> int:
    total = 0
    for path in paths:
        with contextlib.suppress(OSError):
            total += path.stat().st_size
    return total
