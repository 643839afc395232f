"""Warns of environment variables that are nearly ours, since nothing would read them."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable

from ..system.journal import warn_once
from . import presets
from .schema import SETTINGS

ALREADY_NAMED = "_TORCH_CUTLASS_TUNE_MISSPELT"
"""``cutlass-tune run`` lists here what it has warned of, so that the script does not repeat it."""

_PREFIX = "TORCHINDUCTOR_CUTLASS_"
_VARIABLES = (*(setting.variable for setting in SETTINGS.values()), presets.VARIABLE)
# Without the shared prefix, which would make any two names look alike.
_BY_STEM = {name.removeprefix(_PREFIX).removeprefix("TUNE_"): name for name in _VARIABLES}
_WITHOUT_TUNE = [stem for stem, name in _BY_STEM.items() if name == _PREFIX + stem]


def warn_of_misspelt_variables() -> None:
    already_named = os.environ.get(ALREADY_NAMED, "").split()
    for name, meant in misspelt_variables().items():
        if name not in already_named:
            warn_once(f"{name} is not a setting, and is ignored; did you mean {meant}?")


def misspelt_variables() -> dict[str, str]:
    """Each with the nearest of our names."""
    return {name: meant for name in sorted(os.environ) if (meant := _meant_by(name))}


def _meant_by(name: str) -> str | None:
    if name in _VARIABLES:
        return None
    words = name.upper().replace("-", "_").split("_")
    place = next((i for i, word in enumerate(words) if _nearest(word, ["CUTLASS"], 0.75)), None)
    if place is None:
        return None
    start, rest = "".join(words[:place]), words[place + 1 :]
    says_tune = bool(rest and _nearest(rest[0], ["TUNE", "TUNING", "AUTOTUNE"], 0.75))
    stem = "_".join(rest[says_tune:])
    if not _nearest(start, ["TORCHINDUCTOR"], 0.75):  # as in CUTLASS_TUNE_LEVEL
        is_ours = start in ("", "TORCH") and (says_tune or stem in _WITHOUT_TUNE)
        return _BY_STEM.get(stem) if is_ours else None
    if says_tune or stem.startswith("TUNE"):
        nearest = _nearest(stem.removeprefix("TUNE"), _BY_STEM, 0)
    else:  # torch has variables of its own here, so only a close likeness counts
        nearest = _nearest(stem, _BY_STEM, 0.85) or _nearest(stem, _WITHOUT_TUNE, 0.6)
    return nearest and _BY_STEM[nearest]


def _nearest(word: str, among: Iterable[str], likeness: float) -> str | None:
    return next(iter(difflib.get_close_matches(word, among, n=1, cutoff=likeness)), None)
