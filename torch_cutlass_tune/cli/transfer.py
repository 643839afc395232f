"""``cutlass-tune export`` and ``cutlass-tune import``."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated

import torch
import typer

from .. import devices, recall, store
from ..build import cache, pool
from ..build.nvcc_toolchain import fits_driver
from ..build.source import BuildError
from ..files import why_unwritable
from ..problem import Gpu
from ..report.words import counted
from ..settings import Settings
from ..store import bundle
from ..store.bundle import Bundle, Packed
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
    stored = store.all_entries(settings.cache_dir)
    entries = list(filter(bundle.is_current, stored))
    notes = []
    if outdated := len(stored) - len(entries):
        notes.append(f"left out {counted(outdated, 'decision')} about another release's kernels")
    if not entries:
        fail("; ".join([f"{settings.cache_dir} has no decision to export", *notes]), status=1)
    with arguments.plain_errors():
        packed = _binaries(entries, settings, notes) if binaries else []
        bundle.KIND.write(file, (whole := Bundle(entries, packed)).dumps())
    _summarise(whole, f"Wrote {{}} to {file}", notes, as_json)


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
    notes = _notes(whole, here, settings)
    notes += _make_way(whole, settings, remove=replace)
    _summarise(whole, f"Imported {{}} into {settings.cache_dir}", notes, as_json)


def _make_way(whole: Bundle, settings: Settings, *, remove: bool) -> list[str]:
    """Only for decisions that can be served here."""
    directory = settings.cache_dir
    keys = {e.key for e in whole.entries if bundle.is_current(e) and _has_kernels(e, settings)}
    stored = {entry for key in keys for entry in store.entries(directory, key)}
    others = set(filter(bundle.is_current, stored)) - set(whole.entries)
    for other in others if remove else ():
        store.path_of(directory, other.key.name, other.conditions.name).unlink(missing_ok=True)
    fate = "removed" if remove else "kept, and level 0 serves the most thorough: see --replace"
    return (
        [f"{counted(len(others), 'other decision')} for these problems: {fate}"] if others else []
    )


def _has_kernels(entry: store.Entry, settings: Settings) -> bool:
    return all(recall.can_be_had(source, entry, settings) for source in bundle.sources(entry))


def _binaries(entries: list[store.Entry], settings: Settings, notes: list[str]) -> list[Packed]:
    """What the cache lacks is built, as when another rank has tuned it."""
    wanted = [(source, entry) for entry in entries for source in bundle.sources(entry)]
    ours = {source for source, entry in wanted if recall.builds_as_before(source, entry, settings)}
    for build in [pool.build(source, settings) for source in ours]:
        try:
            pool.wait_for(build)
        except BuildError as error:
            fail(f"nothing was exported: {error}", status=1)
    if lost := sum(not _has_kernels(entry, settings) for entry in entries):
        notes.append(f"{counted(lost, 'decision')}: another toolchain's binaries are missing")
    return bundle.pack(bundle.kernels_of(entries), settings)


def _notes(whole: Bundle, here: set[Gpu], settings: Settings) -> list[str]:
    """Why parts of it will not be served on this machine."""
    causes: Counter[str] = Counter()
    for entry in whole.entries:
        key = entry.key
        if not bundle.is_current(entry):
            causes["about another release's kernels, and only a guide for new tuning"] += 1
        elif here and key.gpu not in {gpu.name for gpu in here}:
            causes[f"for {key.gpu}, and not used on {_names(here)}"] += 1
        elif here and (key.gpu, key.sms) not in {(gpu.name, gpu.sms) for gpu in here}:
            causes[f"used only while GEMMs have {key.sms} SMs"] += 1
        elif not _has_kernels(entry, settings):
            toolchain = entry.conditions.toolchain
            causes[f"not served without the binaries or their toolchain ({toolchain})"] += 1
    notes = [f"{counted(count, 'decision')}: {cause}" for cause, count in causes.items()]
    releases = {int(m["major"]) for p in whole.binaries if (m := cache.NAME.fullmatch(p.name))}
    notes += [
        f"this driver cannot run binaries of CUDA {n}" for n in releases if not fits_driver(n)
    ]
    return notes


def _names(gpus: set[Gpu]) -> str:
    return " and ".join(sorted({gpu.name for gpu in gpus}))


def _models(whole: Bundle) -> list[str]:
    return sorted({entry.key.gpu for entry in whole.entries})


def _summarise(whole: Bundle, sentence: str, notes: list[str], as_json: bool) -> None:
    decisions, binaries, models = len(whole.entries), len(whole.binaries), _models(whole)
    if as_json:
        facts = {"decisions": decisions, "binaries": binaries, "gpus": models, "notes": notes}
        typer.echo(json.dumps(facts, indent=1))
        return
    what = f"{counted(decisions, 'decision')} for {', '.join(models)}"
    what += f", with {counted(binaries, 'kernel')},"
    say(sentence.replace("{}", what, 1))
    for note in notes:
        say(f"Note: {note}")
