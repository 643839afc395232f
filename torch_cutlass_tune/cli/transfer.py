"""``cutlass-tune export`` and ``cutlass-tune import``."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import torch
import typer

from .. import store
from ..build import cache, pool
from ..build.nvcc_toolchain import fits_driver
from ..build.source import BuildError
from ..core.calls import is_tuned
from ..core.problem import Gpu
from ..core.settings import Settings
from ..offline import inventory, readiness
from ..offline.inventory import LeftOut
from ..offline.readiness import Readiness
from ..report import words
from ..report.words import counted
from ..store import bundle, recall
from ..store.bundle import Bundle, Packed
from ..system import devices
from ..system.files import why_unwritable
from . import arguments
from .arguments import fail, say


def export(
    file: Annotated[Path, typer.Argument(help="The file to write.")],
    binaries: Annotated[
        bool, typer.Option(help="With the built kernels, so that the other machine builds nothing.")
    ] = True,
    as_json: arguments.Json = False,
) -> None:
    """Write the cache's decisions into one file, for `import` on other machines. Needs no GPU."""
    settings = arguments.settings()
    entries, left_out = _exportable(settings.cache_dir)
    if not entries:
        lines = [f"{settings.cache_dir} has no decision to export", *words.left_out(left_out)]
        fail("\n".join(lines), status=1)
    current, notes = list(filter(bundle.is_current, entries)), []
    if others := len(entries) - len(current):
        notes.append(
            f"{counted(others, 'decision')}: about another release's kernels, so written without "
            "binaries; level 0 builds and checks the winners that are still offered"
        )
    with arguments.plain_errors():
        packed = _binaries(current, settings, notes) if binaries else []
        bundle.KIND.write(file, (whole := Bundle(entries, packed)).dumps())
    _summarise(whole, f"Wrote {{}} to {file}", notes, as_json, left_out)


def import_(
    file: Annotated[Path, typer.Argument(help="A file from `export`.")],
    binaries: Annotated[
        bool, typer.Option(help="Take its built kernels too. They are code: trust their source.")
    ] = True,
    any_gpu: Annotated[
        bool, typer.Option("--any-gpu", help="Even if none of it is for this machine's GPUs.")
    ] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Remove the other decisions for its problems.")
    ] = False,
    as_json: arguments.Json = False,
) -> None:
    """Add an export's decisions to the cache, for use at level 0. Needs no GPU."""
    settings = arguments.settings()
    with arguments.plain_errors():
        whole = Bundle.read(file)
    whole = whole if binaries else Bundle(whole.entries)
    gpus = [devices.gpu_of(torch.device("cuda", index)) for index in range(devices.count())]
    here = {gpu for gpu in gpus if isinstance(gpu, Gpu)}
    if here and not any_gpu and not {e.key.gpu for e in whole.entries} & {g.name for g in here}:
        fail(
            f"nothing was imported: {file} is for {', '.join(_models(whole)) or 'no GPU'}, and "
            f"this machine has {_names(here)}. Tune on this model, or give --any-gpu to fill a "
            "cache that other machines use",
            status=1,
        )
    if fault := why_unwritable(settings.cache_dir):
        fail(fault, status=1)
    if not whole.install(settings.cache_dir):
        fail(f"{file} was imported only in part: {settings.cache_dir} took no more", status=1)
    states = {entry: readiness.of(entry, here, settings) for entry in whole.entries}
    notes = _notes(whole, states, here) + _make_way(states, settings, remove=replace)
    _summarise(whole, f"Imported {{}} into {settings.cache_dir}", notes, as_json)


def _exportable(cache_dir: Path) -> tuple[list[store.Entry], list[LeftOut]]:
    """One decision that `import` refuses would cost the whole file."""
    found, entries = inventory.of_decisions(cache_dir), []
    for stored in found.stored:
        problem = stored.entry.key.problem
        if is_tuned(problem):
            entries.append(stored.entry)
        else:
            cause = f"{problem.op!r} in {problem.dtype!r} is not a GEMM that is tuned"
            found.left_out.append(LeftOut(str(stored.path), "damaged", cause))
    return entries, found.left_out


def _make_way(
    imported: dict[store.Entry, Readiness], settings: Settings, *, remove: bool
) -> list[str]:
    """Only for decisions that can be served here."""
    keys = {entry.key for entry, state in imported.items() if state.is_served}
    stored = inventory.of_decisions(settings.cache_dir).stored
    others = [one.path for one in stored if one.entry.key in keys and one.entry not in imported]
    for path in others if remove else ():
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            fail(f"all was imported, but {path} cannot be removed: {error.strerror}", status=1)
    fate = "removed" if remove else "kept, and level 0 may serve those instead: see --replace"
    return (
        [f"{counted(len(others), 'other decision')} for these problems: {fate}"] if others else []
    )


def _binaries(entries: list[store.Entry], settings: Settings, notes: list[str]) -> list[Packed]:
    """What the cache lacks is built, as when another rank has tuned it."""
    wanted = [(source, entry) for entry in entries for source in bundle.sources(entry)]
    ours = {source for source, entry in wanted if recall.builds_as_before(source, entry, settings)}
    for build in [pool.build(source, settings) for source in ours]:
        try:
            pool.wait_for(build)
        except BuildError as error:
            fail(f"nothing was exported: {error}", status=1)
    packed = bundle.pack(bundle.kernels_of(entries), settings)
    have = {one.name[:32] for one in packed}
    missing = {s for s in {source for source, _ in wanted} if cache.source_key(s) not in have}
    if lost := {entry for source, entry in wanted if source in missing}:
        notes.append(
            f"{counted(len(lost), 'decision')}: binaries are missing, so the machine that imports "
            "them needs a compiler"
        )
    return packed


def _notes(whole: Bundle, states: dict[store.Entry, Readiness], here: set[Gpu]) -> list[str]:
    """What keeps parts of it from being served at once on this machine."""
    causes: Counter[str] = Counter()
    for entry, state in states.items():
        key = entry.key
        if here and key.gpu not in {gpu.name for gpu in here}:
            causes[f"for {key.gpu}, and not used on {_names(here)}"] += 1
        elif here and (key.gpu, key.sms) not in {(gpu.name, gpu.sms) for gpu in here}:
            causes[f"used only while GEMMs have {key.sms} SMs"] += 1
        elif state is not Readiness.READY:
            causes[_prospect(entry, state)] += 1
    notes = [f"{counted(count, 'decision')}: {cause}" for cause, count in causes.items()]
    releases = {int(m["major"]) for p in whole.binaries if (m := cache.NAME.fullmatch(p.name))}
    notes += [
        f"this driver cannot run binaries of CUDA {n}" for n in releases if not fits_driver(n)
    ]
    return notes


def _prospect(entry: store.Entry, state: Readiness) -> str:
    if bundle.is_current(entry):
        cause = f"without the binaries or their toolchain ({entry.conditions.toolchain})"
    else:
        cause = "about another release's kernels"
    outcome = {
        Readiness.NEEDS_BUILD: "level 0 builds and checks the winners at first use",
        Readiness.NO_COMPILER: "the winners are not served without a compiler: see `doctor`",
        Readiness.NOT_OFFERED: "this release does not offer the winners, so tune these again",
    }
    return f"{cause}; {outcome[state]}"


def _names(gpus: set[Gpu]) -> str:
    return " and ".join(sorted({gpu.name for gpu in gpus}))


def _models(whole: Bundle) -> list[str]:
    return sorted({entry.key.gpu for entry in whole.entries})


def _summarise(
    whole: Bundle, sentence: str, notes: list[str], as_json: bool, left_out: Sequence[LeftOut] = ()
) -> None:
    decisions, binaries, models = len(whole.entries), len(whole.binaries), _models(whole)
    unread = words.left_out(left_out)
    notes = [*notes, *unread[:1]]
    if as_json:
        facts = {"decisions": decisions, "binaries": binaries, "gpus": models, "notes": notes}
        typer.echo(json.dumps(facts | {"left_out": list(map(asdict, left_out))}, indent=1))
        return
    what = f"{counted(decisions, 'decision')} for {', '.join(models)}"
    what += f", with {counted(binaries, 'kernel')},"
    say(sentence.replace("{}", what, 1))
    for note in notes:
        say(f"Note: {note}")
    for line in unread[1:]:
        say(line)
