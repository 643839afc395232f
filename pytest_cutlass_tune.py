"""The pytest plugin of torch_cutlass_tune. docs/presets.md describes it.

pytest loads it into every run, so it lives outside the package and imports torch only when asked.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from torch_cutlass_tune.config.presets import Preset
    from torch_cutlass_tune.core.decision import Decision

_NAME = "cutlass_tune_preset"  # of the marker, the ini key and the option's value
_OPTION = "--cutlass-tune-preset"
_FIXTURE = "assert_cutlass_ran"
_MOST_DECISIONS = 10  # in a failure's message

_PRESET: pytest.StashKey[Preset | None] = pytest.StashKey()
_UNDO: pytest.StashKey[contextlib.ExitStack] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    meaning = (
        "turn torch_cutlass_tune on for each test, with this preset: "
        "ci, quick, default, thorough or the path of a TOML file"
    )
    parser.getgroup("cutlass-tune").addoption(_OPTION, metavar="PRESET", help=meaning)
    parser.addini(_NAME, meaning)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{_NAME}(preset): turn torch_cutlass_tune on for this test, with this preset in place "
        f"of that of {_OPTION}; None for no preset",
    )


def pytest_sessionstart(session: pytest.Session) -> None:
    config, preset = session.config, None
    if given := config.getoption(_NAME):
        preset = _load(given, config.invocation_params.dir, _OPTION)
    elif given := config.getini(_NAME):
        preset = _load(given, config.inipath.parent if config.inipath else config.rootpath, _NAME)
    config.stash[_PRESET] = preset


@pytest.hookimpl(tryfirst=True)  # xdist sends the tests to be scheduled from this hook
def pytest_collection_finish(session: pytest.Session) -> None:
    try:
        for item in session.items:
            item.stash[_PRESET] = _preset_of(item)
    except pytest.UsageError as error:
        if not hasattr(session.config, "workerinput"):
            raise
        # xdist takes an exception in a worker for a crash, and would lose the message.
        report = pytest.CollectReport(item.nodeid, "failed", str(error), [])
        session.config.hook.pytest_collectreport(report=report)
        session.items.clear()
    if any(_FIXTURE in getattr(item, "fixturenames", ()) for item in session.items):
        _watch_launches()  # already, for code that an earlier test or a wider fixture warms up


def _watch_launches() -> None:
    from torch_cutlass_tune import lowering

    if lowering.install() is None:
        from torch_cutlass_tune.lowering.patches import table

        table.watch_launches()


def _preset_of(item: pytest.Item) -> Preset | None:
    marker = item.get_closest_marker(_NAME)
    if marker is None:
        return item.config.stash.get(_PRESET, None)
    origin = f"the {_NAME} marker of {item.nodeid}"
    if len(marker.args) != 1 or marker.kwargs:
        raise pytest.UsageError(f'{origin} takes one positional argument, such as "ci"')
    (given,) = marker.args
    return None if given is None else _load(given, item.path.parent, origin)


def _load(given: str | Path, directory: Path, origin: str) -> Preset:
    from torch_cutlass_tune.config import presets, snapshot

    if isinstance(given, str | Path) and given not in presets.NAMES:
        given = directory / Path(given).expanduser()
    try:
        presets.check_environment()
        snapshot.current_settings()  # or a bad variable would fail each test in its compile
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None
    try:
        return presets.preset(given)
    except ValueError as error:
        raise pytest.UsageError(f"{origin}: {error}") from None


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, object, None]:
    if preset := item.stash.get(_PRESET, None):
        item.stash[_UNDO] = _apply(preset)
    yield


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, object, None]:
    yield
    if undo := item.stash.get(_UNDO, None):
        undo.close()


def _apply(preset: Preset) -> contextlib.ExitStack:
    import torch

    from torch_cutlass_tune import config

    with contextlib.ExitStack() as undo:
        torch.compiler.reset()
        undo.callback(torch.compiler.reset)
        # Not enable() and disable(), which would also undo an enable() of the suite's own.
        undo.enter_context(config.patch(cutlass_tune_enabled=True))
        undo.enter_context(preset)
        return undo.pop_all()


@pytest.fixture
def assert_cutlass_ran() -> Iterator[Callable[[], contextlib.AbstractContextManager[set[str]]]]:
    """``with assert_cutlass_ran() as kernels:`` fails unless the block runs a CUTLASS kernel.

    A replay of a CUDA graph counts, and tuning's trial launches do not. ``kernels`` gets the names.
    """
    import torch_cutlass_tune
    from torch_cutlass_tune.lowering.patches import launches

    _watch_launches()
    unentered = 0

    @contextlib.contextmanager
    def check() -> Iterator[set[str]]:
        __tracebackhide__ = True
        nonlocal unentered
        unentered -= 1
        earlier = torch_cutlass_tune.decisions()
        with launches.recording() as kernels:
            yield kernels
        if not kernels:
            raise AssertionError(f"no CUTLASS kernel ran in the block. {_explain(earlier)}")

    def new_check() -> contextlib.AbstractContextManager[set[str]]:
        nonlocal unentered
        unentered += 1
        return check()

    yield new_check
    if unentered:
        pytest.fail(f"{_FIXTURE}() checks nothing unless it opens a `with` block", pytrace=False)


def _explain(earlier: list[Decision]) -> str:
    import torch_cutlass_tune

    if not torch_cutlass_tune.config.cutlass_tune_enabled:
        return f"The backend is off: use {_OPTION}, the {_NAME} marker, or enable()."
    known, every = set(map(id, earlier)), torch_cutlass_tune.decisions()
    if made := [decision for decision in every if id(decision) not in known]:
        return f"It decided:{_listed(made)}"
    silence = "It made no new decision: does it call a GEMM that is compiled with max-autotune?"
    return f"{silence} The latest of this process:{_listed(every)}" if every else silence


def _listed(decisions: list[Decision]) -> str:
    return "".join(
        f"\n  {d.problem}: {d.choice or 'stock path'} ({d.source}): {d.reason}"
        for d in decisions[-_MOST_DECISIONS:]
    )
