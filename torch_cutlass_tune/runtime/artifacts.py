"""Sends our binaries and decisions along with ``torch.compiler.save_cache_artifacts``."""

from __future__ import annotations

from typing import Any

from torch.compiler._cache import CacheArtifact, CacheArtifactFactory

from ..build.source import Source
from ..config.snapshot import current_settings
from ..core.settings import Settings
from ..store import Entry
from ..store.bundle import Bundle, kernels_of, pack
from ..system.documents import FileError
from ..system.files import digest
from ..system.journal import warn_once

# What this process's graphs use. Nothing is read or encoded until artifacts are saved.
_entries: dict[Entry, None] = {}
_kernels: dict[tuple[Source, str], None] = {}


def note_entry(entry: Entry) -> None:
    _entries[entry] = None


def note_kernel(source: Source, built_by: str) -> None:
    _kernels[source, built_by] = None


@CacheArtifactFactory.register
class _Artifact(CacheArtifact):
    @staticmethod
    def type() -> str:
        return "cutlass_tune"

    def populate_cache(self) -> None:
        try:
            Bundle.loads(self.content, "a cache artifact").install(current_settings().cache_dir)
        except FileError as error:
            warn_once(f"{error}; its kernels will be built again")


def _bundles(settings: Settings) -> list[Bundle]:
    """One for each thing, since torch leaves out those that an earlier call has saved."""
    packed = pack({*_kernels, *kernels_of(_entries)}, settings)
    return [*(Bundle([], [one]) for one in packed), *(Bundle([entry]) for entry in _entries)]


def add_ours(stock: Any, cls: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the function that serialises torch's artifacts."""
    if _entries or _kernels:
        for content in map(Bundle.dumps, _bundles(current_settings())):
            cls.record_artifact(_Artifact.type(), digest(content.decode()), content)
    return stock(cls, *args, **kwargs)
