"""Replays the search on recorded sweeps. ``python -m tests.search.replay`` prints the tables."""

import contextlib
import functools
import random
import statistics
from dataclasses import replace
from unittest import mock

from tests.helpers import ROOT
from torch_cutlass_tune.bench import fit, sweep
from torch_cutlass_tune.core.decision import SWIZZLES
from torch_cutlass_tune.core.settings import Search
from torch_cutlass_tune.kernels import cost
from torch_cutlass_tune.kernels.cute import surcharges
from torch_cutlass_tune.kernels.cute.swapped import cost as swapped_cost
from torch_cutlass_tune.search import generator
from torch_cutlass_tune.search.plan import SearchPlan

from .recorded import RecordedBench, RecordedScreen, tune

SWEEPS = ROOT / "tests" / "data" / "sweeps"


def swept(search):
    """Without cute's stream-K kernels, which a sweep has only where the model offered them."""
    return replace(search, deny_regex="_streamk_")


@functools.cache
def recorded(name):
    return sweep.load(SWEEPS / f"{name}.json.gz")


def lookup(name, problem):
    """A candidate's time. One that the sweep left out as a duplicate runs as a lesser swizzle."""
    times = recorded(name)[1][problem]

    def time_of(candidate):
        same = [
            c
            for c in times
            if (c.kernel, c.raster, c.split)
            == (candidate.kernel, candidate.raster, candidate.split)
            and c.swizzle <= candidate.swizzle
        ]
        return times[max(same, key=lambda c: c.swizzle)]

    return lambda candidate: times.get(candidate) or time_of(candidate)


def losses(name, choose):
    """How much slower what ``choose(problem, gpu, time_of)`` picks is than the best of all."""
    gpu, sweeps = recorded(name)
    found = []
    for problem, times in sweeps.items():
        time_of = lookup(name, problem)
        found.append(time_of(choose(problem, gpu, time_of)) / min(times.values()) - 1)
    return found


def searching(search, noise=0.0):
    """With ``noise``, each time that the search sees is off by that standard deviation."""

    def choose(problem, gpu, time_of):
        gauss = random.Random(str(problem)).gauss

        def seen(candidate):
            return time_of(candidate) * gauss(1, noise)

        plan = SearchPlan.make(problem, gpu, swept(search))
        return tune(plan, [], RecordedScreen(seen), RecordedBench(seen)).candidate

    return choose


def best_ranked(search, count, rank=generator.rank):
    return lambda problem, gpu, time_of: min(rank(problem, gpu, swept(search))[:count], key=time_of)


def other_raster(problem, gpu, time_of):
    ranked = generator.rank(problem, gpu, swept(Search()))
    best = min(ranked, key=time_of)
    return max((candidate for candidate in ranked if candidate.kernel == best.kernel), key=time_of)


def fitted_to_random_layers(every=1):
    """The shipped rates have seen the workloads' shapes, and these have not."""
    gpu, sweeps = recorded("random_cute")
    rates = fit.fit(gpu, {p: dict(list(times.items())[::every]) for p, times in sweeps.items()})
    return {cost: rates, swapped_cost: fit.fit_swapped(gpu, sweeps, rates)}


def fitted_to_varied_layers(part):
    gpu, sweeps = recorded("varied_cute")
    return fit.fit_surcharges(gpu, dict(list(sweeps.items())[part]))


@contextlib.contextmanager
def with_rates(rates):
    with (
        mock.patch.object(cost, "RATES", rates[cost]),
        mock.patch.object(swapped_cost, "RATES", rates[swapped_cost]),
    ):
        yield


def varied_losses(choose, halves):
    """Each half of the layers, with the surcharges of the other. All kinds are in both."""
    found = []
    for start, extra in zip((1, 0), halves, strict=True):
        with mock.patch.object(surcharges, "SURCHARGES", extra):
            found += losses("varied_cute", choose)[start::2]
    return found


def row(title, *columns):
    cells = (f"{statistics.mean(column):.1%}, {max(column):.1%}" for column in columns)
    print(f"| {title} | {' | '.join(cells)} |")


def main():
    refitted = fitted_to_random_layers()
    halves = [fitted_to_varied_layers(slice(start, None, 2)) for start in (0, 1)]

    def each_sweep(title, chooser, **settings):
        cute, collective = (Search(families=(f,), **settings) for f in ("cute", "collective"))
        with with_rates(refitted):
            unseen = losses("workloads_cute", chooser(cute))
        row(
            title,
            losses("random_cute", chooser(cute)),
            varied_losses(chooser(cute), halves),
            unseen,
            losses("workloads_cute", chooser(cute)),
            losses("workloads_collective", chooser(collective)),
        )

    print("Slower than the best of all, on average and at worst.")
    print("| Search | Random | Varied, refitted | Workloads, refitted | Workloads | Collective |")
    for cap in (1, 4, 10):
        each_sweep(f"Cap {cap}", searching, cap=cap)
    for level in range(1, 5):
        each_sweep(f"Level {level}", searching, level=level)
    each_sweep("Level 2, 1% noise", functools.partial(searching, noise=0.01))
    each_sweep("Level 2, ranking alone", searching, basin_probes=False, max_refine_iters=0)

    print("\nSwizzles: the best candidate that has them, then what the default level finds.")
    for swizzles in (*((swizzle,) for swizzle in SWIZZLES), SWIZZLES):
        search = Search(swizzles=swizzles)
        choosers = best_ranked(search, None), searching(search)
        row(list(swizzles), *(losses("workloads_cute", choose) for choose in choosers))

    print("The same with the other raster order, for each layer's best kernel at swizzle 2.")
    row("[2]", losses("workloads_cute", other_raster))

    try:
        from .nvidia_heuristics import rank
    except ImportError:
        print("\nInstall nvidia-matmul-heuristics to compare its ranking with ours.")
        return
    print("\nThe best of the first few, as ranked by us and by nvidia-matmul-heuristics.")
    for count in (1, 4, 10):
        for title, ranker in (("ours", generator.rank), ("NVIDIA's", rank)):
            chooser = functools.partial(best_ranked, count=count, rank=ranker)
            each_sweep(f"First {count}, {title}", chooser)


if __name__ == "__main__":
    main()
