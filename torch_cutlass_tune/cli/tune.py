"""``cutlass-tune tune``."""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from torch.distributed.rendezvous import rendezvous

from .. import config
from ..config import job
from ..offline import shapes
from ..offline.tasks import Task
from ..store import record
from ..system import bounded, devices
from ..system.documents import decode, read_bytes
from ..system.files import why_unwritable
from ..tuning import job_store
from . import arguments
from .arguments import fail, say

if TYPE_CHECKING:
    from ..offline.batch import Result

_INTERRUPTED = 130
_JSON_OBJECT = re.compile(r'\s*\{\s*(["}]|$)')  # and not a title in braces


def tune(
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[FILE]...",
            help="Records from `run --record`, or CSV files with the columns m, n and k.",
        ),
    ] = None,
    layers: Annotated[
        list[str] | None,
        typer.Option(
            "--shape",
            metavar="MxNxK",
            help="A linear layer: M rows, K in, N out. May be repeated. "
            f"A size may be {shapes.MAX_SIZE}, and a tensor have {shapes.MAX_ELEMENTS} elements.",
        ),
    ] = None,
    dtype: arguments.Dtype = "bf16",
    bias: Annotated[bool, typer.Option("--bias", help="The layers have a bias.")] = False,
    preset: arguments.Preset = None,
    backends: Annotated[
        str | None,
        typer.Option(help="In place of max_autotune_gemm_backends; ATEN,CUTLASS is quickest."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only list what would be tuned. Needs no GPU.")
    ] = False,
    as_json: arguments.Json = False,
) -> None:
    """Tune GEMMs into the cache. Run it again to resume, or under torchrun to divide the work."""
    if not files and not layers:
        fail("name a record, a CSV file of shapes, or a --shape")
    dtype, backends = arguments.parse_dtype(dtype), arguments.parse_backends(backends)
    with arguments.plain_errors():
        wanted = [x for file in files or () for x in _read(file, dtype, bias, backends)]
        wanted += [_layer(text, dtype, bias) for text in layers or ()]
        rank = job.rank()
    tasks = list({task.identity: task for task in map(Task.of, wanted)}.values())

    changes: dict[str, str | None] = {"cutlass_tune_record_file": None}
    changes |= {} if backends is None else {"max_autotune_gemm_backends": backends}
    with arguments.using(preset), config.patch(changes):
        arguments.settings()
        if dry_run:
            names = [task.name for task in tasks]
            typer.echo(json.dumps(names, indent=1) if as_json else "\n".join(names))
            return
        results = _tune(tasks, rank, quiet=as_json)

    counts = Counter(result.status for result in results)
    if rank.number > 0:
        return  # torchrun would answer a failure by killing the ranks that still work
    if as_json:
        typer.echo(json.dumps(list(map(asdict, results)), indent=1))
    else:
        say(
            f"{counts['tuned']} tuned, {counts['stored']} already stored, {counts['failed']} failed"
        )
    if counts["failed"]:
        fail(f"{counts['failed']} of {len(results)} GEMMs have no stored decision", status=1)


def _read(
    path: Path, dtype: str, bias: bool, backends: str | None
) -> list[record.Item] | list[shapes.Shape]:
    content = read_bytes(path)
    if shapes.is_workbook(content) or not _JSON_OBJECT.match(decode(content, path)):
        table = shapes.read(content, path, dtype, bias)
        if table.ignored_columns:
            say(f"{path}: these columns are ignored: {', '.join(table.ignored_columns)}", err=True)
        for note in table.notes:
            say(note, err=True)
        return table.shapes
    if not (items := record.loads(content, path)):
        fail(
            f"{path} holds no GEMMs: the script must run torch.compile on a GPU, with "
            "max-autotune or under `run --always`"
        )
    return [item if backends is None else replace(item, backends=backends) for item in items]


def _layer(text: str, dtype: str, bias: bool) -> shapes.Shape:
    try:
        return shapes.Shape(*arguments.parse_shape(text), dtype=dtype, bias=bias).checked()
    except ValueError as error:
        fail(f"--shape {text}: {error}")


def _tune(tasks: list[Task], rank: job.Rank, *, quiet: bool) -> list["Result"]:
    settings = arguments.settings()
    if not settings.use_store:
        fail("nothing would be kept: Inductor's caches are off, and with them our store")
    if not settings.why_not_tuning and (fault := why_unwritable(settings.cache_dir)):
        fail(fault, status=1)
    device = devices.own(rank.on_host)
    if isinstance(gpu := devices.gpu_of(device), str):
        fail(f"nothing was tuned: {gpu}", status=1)

    from ..offline.batch import work_through  # these import Inductor, which takes seconds
    from ..tuning.misses import MissError

    results = []
    try:
        with _in_job(rank):
            for result in work_through(tasks, device, gpu, settings, rank):
                results.append(result)
                if rank.number == 0:
                    say(f"[{len(results)}/{len(tasks)}] {_line(result, rank)}", err=quiet)
                elif result.status == "failed":
                    say(_line(result, rank), err=True)
    except MissError as error:
        fail(str(error), status=1)
    except KeyboardInterrupt:
        fail(f"stopped after {len(results)} of {len(tasks)}: run it again to resume", _INTERRUPTED)
    return results


@contextlib.contextmanager
def _in_job(rank: job.Rank) -> Iterator[None]:
    if rank.of == 1:
        yield
        return
    try:
        store, _, _ = bounded.call(lambda: next(rendezvous("env://")), job_store.TIME_LIMIT_S)
    except (RuntimeError, ValueError) as error:
        fail(f"the job's store cannot be reached: {str(error).splitlines()[0]}", status=1)
    with job_store.joined(store):
        yield


def _line(result: "Result", rank: job.Rank) -> str:
    by = f" by rank {result.rank}" * (rank.of > 1)
    outcome = result.reason if result.winner is None else f"{result.winner}, {result.reason}"
    return f"{result.task}: {result.status}{by} in {result.seconds:.1f} s: {outcome}"
