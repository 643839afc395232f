"""Each test runs pytest in a new process, as a user would."""

import os
import sys

import pytest

from tests.helpers import ROOT

pytest_plugins = ["pytester"]


@pytest.fixture
def run(pytester, monkeypatch):
    # All of sys.path, since pytester moves both the working directory and the home directory.
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(ROOT), *sys.path])))

    def run(source, *arguments):
        pytester.makepyfile(test_suite=source)
        plugin = ["-p", "pytest_cutlass_tune", "--strict-markers"]
        return pytester.runpytest_subprocess(*plugin, *arguments, timeout=600)

    return run


def test_unless_asked_it_imports_nothing(run):
    source = """
        import sys

        def test_idle():
            assert "pytest_cutlass_tune" in sys.modules
            assert not {"torch", "torch_cutlass_tune"} & set(sys.modules)
    """
    run(source).assert_outcomes(passed=1)


PRESETS = """
    import pytest, torch
    from torch_cutlass_tune import config

    preset = pytest.mark.cutlass_tune_preset

    def state():
        return config.cutlass_tune_enabled, config.cutlass_tune_level

    @pytest.fixture(scope="module")
    def wide():
        return state()

    @pytest.fixture
    def narrow():
        yield state()
        assert state() == (True, 1)

    def test_the_suites_preset_covers_fixtures(wide, narrow):
        assert wide == narrow == state() == (True, 1)

    @pytest.mark.xfail(strict=True)
    def test_a_failure():
        config.cutlass_tune_level = 0
        assert False

    @preset(None)
    def test_all_was_restored():
        assert state() == (False, 2)
        assert not config.entries.is_assigned("cutlass_tune_enabled")

    @preset("thorough")
    class TestMarked:
        def test_the_marker_overrides(self):
            assert state() == (True, 3)

        @preset("mine.toml")
        def test_the_closest_marker_overrides(self):
            assert state() == (True, 4)

    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(1) or graph)
    graphs = []

    @pytest.mark.parametrize("_", [
        pytest.param(0, marks=preset(None)), 1, 2, pytest.param(3, marks=preset(None))
    ])
    def test_dynamo_is_reset_before_and_after(_):
        graphs.clear()
        compiled(torch.ones(1))
        assert graphs == [1]
"""


@pytest.mark.parametrize(
    ("in_ini", "arguments"),
    [
        ("ci", []),
        ("thorough", ["--cutlass-tune-preset=ci", "-n", "2", "--dist=loadfile"]),
    ],
    ids=["ini", "option_under_xdist"],
)
def test_each_test_has_its_preset(run, pytester, in_ini, arguments):
    if "-n" in arguments:
        pytest.importorskip("xdist")
    pytester.makeini(f"[pytest]\ncutlass_tune_preset = {in_ini}")
    pytester.makefile(".toml", mine="cutlass_tune_level = 4")
    run(PRESETS, *arguments).assert_outcomes(passed=8, xfailed=1)


def test_a_suites_own_enable_outlasts_a_preset_that_lies_beside_the_ini_file(
    run, pytester, monkeypatch
):
    pytester.makeini("[pytest]\ncutlass_tune_preset = mine.toml")
    pytester.makefile(".toml", mine="cutlass_tune_level = 4")
    monkeypatch.chdir(pytester.mkdir("elsewhere"))
    source = """
        import pytest, torch_cutlass_tune as tune

        @pytest.fixture(scope="session", autouse=True)
        def backend():
            tune.enable()

        def test_first():
            assert tune.config.cutlass_tune_level == 4

        @pytest.mark.cutlass_tune_preset(None)
        def test_second():
            assert tune.config.cutlass_tune_enabled
    """
    run(source, "..").assert_outcomes(passed=2)


def test_a_preset_that_a_wide_fixture_holds_ends_with_it(run):
    source = """
        import pytest, torch_cutlass_tune as tune

        class TestHeld:
            @pytest.fixture(scope="class", autouse=True)
            def held(self):
                with tune.preset("thorough"):
                    yield

            @pytest.mark.cutlass_tune_preset("ci")
            def test_first(self):
                assert tune.config.cutlass_tune_enabled

            def test_second(self):
                assert tune.config.cutlass_tune_level == 3

        def test_after():
            assert (tune.config.cutlass_tune_level, tune.config.cutlass_tune_runoff) == (2, True)
    """
    run(source).assert_outcomes(passed=3)


def marked(arguments):
    return f"""
        import pytest
        def test_good(): open("ran", "w").close()
        @pytest.mark.cutlass_tune_preset({arguments})
        def test_bad(): pass
    """


@pytest.mark.parametrize(
    ("marker", "option", "variable", "message"),
    [
        ("'ci'", "fast", "", "--cutlass-tune-preset: a preset is one of ci, *there is no *fast'"),
        ("'bad.toml'", "", "", "*marker of test_suite.py::test_bad: *bad.toml: there is no key*"),
        ("", "", "", "*marker of test_suite.py::test_bad takes one positional argument*"),
        ("'ci'", "", "x", "*got 'x' (from TORCHINDUCTOR_CUTLASS_TUNE_LEVEL)"),
    ],
    ids=["option", "marker", "empty_marker", "variable"],
)
def test_a_bad_preset_is_a_usage_error(
    run, pytester, monkeypatch, marker, option, variable, message
):
    pytester.makefile(".toml", bad="level = 1")
    monkeypatch.setenv("TORCHINDUCTOR_CUTLASS_TUNE_LEVEL", variable)
    result = run(marked(marker), f"--cutlass-tune-preset={option}")
    result.stderr.fnmatch_lines([f"ERROR: {message}"])
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert not (pytester.path / "ran").exists()


def test_under_xdist_a_bad_marker_is_a_collection_error(run, pytester):
    pytest.importorskip("xdist")
    result = run(marked(""), "-n", "2")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*test_bad takes one positional argument*"])
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    assert not (pytester.path / "ran").exists()


FIXTURE = """
    import pytest, torch, torch.nn.functional as F, torch_cutlass_tune as tune
    from torch._inductor import config as inductor
    from torch_cutlass_tune.search import runoff

    pytestmark = pytest.mark.cutlass_tune_preset("ci")
    NO_GRAPHS = "max-autotune-no-cudagraphs"

    @pytest.fixture(autouse=True)
    def quickly():
        tune.decisions(reset=True)
        with inductor.patch(max_autotune_gemm_backends="ATEN", shape_padding=False):
            yield

    def layer(mode=NO_GRAPHS, after=lambda y: y, **options):
        x, w = torch.randn(2, 256, 256, dtype=torch.bfloat16, device=DEVICE)
        compiled = torch.compile(lambda x, w: after(F.linear(x, w)), mode=mode, **options)
        return lambda: compiled(x, w)

    def chosen():
        return {d.candidate.kernel for d in tune.decisions()}

    def test_it_passes_in_the_call_that_compiles_and_in_later_ones(assert_cutlass_ran):
        call = layer()
        for _ in range(2):
            with assert_cutlass_ran() as kernels:
                call()
            assert kernels == chosen()

    def test_a_kernel_that_was_chosen_but_not_called_fails(assert_cutlass_ran):
        layer()()
        with pytest.raises(AssertionError, match=r"(?s)no new decision.*cutlass_tune_.*fastest"):
            with assert_cutlass_ran():
                pass

    def test_trial_launches_do_not_count(assert_cutlass_ran, monkeypatch):
        # The loser is launched as generated code would launch it, to time the host.
        library = lambda finalists: next(f for f in finalists if f.backend == "aten")
        monkeypatch.setattr(runoff, "verdict", lambda finalists: (library(finalists), "rigged"))
        monkeypatch.setattr(runoff, "launches_at_stake", lambda winner, finalists: finalists)
        tune.config.cutlass_tune_stock_fallback = True
        with pytest.raises(AssertionError, match=r"(?s)no CUTLASS kernel ran.*decided:.*rigged"):
            with assert_cutlass_ran():
                layer()()
        assert all(f.host_us for f in tune.decisions()[0].finalists)
"""

ON_THE_STAND_IN = """
    from tests.lowering.stand_in import Launcher, StandIn
    from torch_cutlass_tune.system import devices

    DEVICE = "cpu"

    class Graph:
        capture_end = replay = lambda self: None

    torch.cuda.CUDAGraph = Graph

    @pytest.fixture(autouse=True)
    def stand_in(monkeypatch):
        return StandIn(monkeypatch)

    @pytest.mark.parametrize("options", [{"after": torch.relu}, {"dynamic": True}])
    def test_fused_and_dynamic_gemms_count(assert_cutlass_ran, options):
        tune.config.cutlass_tune_dynamic_buckets = []
        with assert_cutlass_ran() as kernels:
            layer(**options)()
        assert kernels == chosen()

    def test_a_kernel_that_gives_way_to_aten_fails(assert_cutlass_ran, monkeypatch):
        layer()()
        torch.compiler.reset()
        monkeypatch.setattr(Launcher, "bind", lambda *addresses: None)
        with pytest.raises(AssertionError, match="stored"):
            with assert_cutlass_ran():
                layer()()

    def test_a_replay_counts_and_a_capture_does_not(assert_cutlass_ran, monkeypatch):
        call, graph, empty = layer(), Graph(), Graph()
        call()
        monkeypatch.setattr(devices, "is_capturing", lambda: True)
        with pytest.raises(AssertionError), assert_cutlass_ran():
            call()
            graph.capture_end()
            empty.capture_end()
            empty.replay()
        with assert_cutlass_ran() as kernels:
            graph.replay()
        assert kernels == chosen()

    @pytest.mark.cutlass_tune_preset(None)
    def test_it_says_when_the_backend_is_off(assert_cutlass_ran):
        with pytest.raises(AssertionError, match="backend is off"), assert_cutlass_ran():
            pass

    def test_the_blocks_own_error_comes_through(assert_cutlass_ran):
        with pytest.raises(KeyError), assert_cutlass_ran():
            raise KeyError

    def test_without_with(assert_cutlass_ran):
        assert_cutlass_ran()
"""

ON_THE_GPU = """
    from tests.helpers import our_kernels_profiled

    DEVICE = "cuda"

    def test_cuda_graphs(assert_cutlass_ran):
        call = layer("max-autotune")
        for _ in range(4):  # warms up, records, then replays
            with assert_cutlass_ran() as kernels:
                call()
            assert kernels == chosen()
        assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
        with assert_cutlass_ran() as kernels:
            profiled = our_kernels_profiled(call)
        assert kernels == profiled

    def test_a_replay_counts_and_a_capture_does_not(assert_cutlass_ran):
        call, graph = layer(), torch.cuda.CUDAGraph()
        call()
        with pytest.raises(AssertionError, match="no CUTLASS kernel ran"), assert_cutlass_ran():
            with torch.cuda.graph(graph):
                call()
        with assert_cutlass_ran() as kernels:
            graph.replay()
        assert kernels == chosen()
"""


@pytest.fixture
def no_cached_graphs(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_FX_GRAPH_CACHE", "0")


@pytest.mark.usefixtures("no_cached_graphs")
def test_the_fixture_on_the_stand_in(run):
    result = run(FIXTURE + ON_THE_STAND_IN)
    result.assert_outcomes(passed=10, errors=1)
    result.stdout.fnmatch_lines(["*teardown of test_without_with*", "*checks nothing unless*"])


@pytest.mark.gpu
@pytest.mark.usefixtures("no_cached_graphs")
def test_the_fixture_on_the_gpu(run):
    run(FIXTURE + ON_THE_GPU).assert_outcomes(passed=5)
