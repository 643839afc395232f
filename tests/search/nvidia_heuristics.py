"""Our candidates, ranked by the timing model of nvidia-matmul-heuristics for an H100."""

import atexit
import ctypes
import functools
import math
from dataclasses import replace

import nvMatmulHeuristics as nv

from torch_cutlass_tune.kernels import tiling_of
from torch_cutlass_tune.search import generator

_LAYOUT = nv.NvMatmulHeuristicsMatmulLayout.NT_ROW_MAJOR  # x @ w.T


@functools.cache
def _library():
    library = nv.NvMatmulHeuristicsInterface(
        nv.NvMatmulHeuristicsTarget.CUTLASS3,
        precision="TST",  # bfloat16, accumulated in float32
        flags=nv.NvMatmulHeuristicsFlags.PERF_MODEL_BASED_AUTO_TUNING,
    )
    card = library.createHardwareDescriptor()
    library.setHardwarePredefinedGpu(card, nv.NvMatmulHeuristicsNvidiaGpu.H100_SXM)
    library.loadInternalDiscoverySet(_LAYOUT, card)
    atexit.register(setattr, library, "handle", None)  # its destructor crashes at exit
    return library, card


def _seconds(candidate, problem):
    library, card = _library()
    tiling = tiling_of(candidate)
    is_swapped = "swapped" in candidate.kernel
    m, n = (problem.n, problem.m) if is_swapped else (problem.m, problem.n)
    if is_swapped and candidate.family == "cute":  # which names its tile in the problem's frame
        tiling = replace(tiling, tile_m=tiling.tile_n, tile_n=tiling.tile_m)
    config = library.nvmmhKernelConfiguration(
        cta=(tiling.tile_m, tiling.tile_n, tiling.tile_k),
        warp=(64, tiling.tile_n // 2, tiling.tile_k),  # as the library describes its own kernels
        instr=(64, 8, 16),
        splitK=candidate.split,
        loadStages=getattr(tiling, "stages", 210 * 1024 // tiling.stage_bytes),
        gridSwizzle=candidate.swizzle,
        ctaOrder=candidate.raster == "along_m",
        cluster=(tiling.cluster_m, tiling.cluster_n),
    )
    return library.nvMatmulHeuristicsEstimateRuntime(
        library.handle,
        library.precision.encode(),
        ctypes.c_int(library.target),
        ctypes.byref(library.makeNvMatmulHeuristicsProblem(m, n, problem.k, _LAYOUT)),
        ctypes.byref(config),
        card,
    )


def rank(problem, gpu, search):
    candidates = sorted(generator.rank(problem, gpu, search), key=str)
    # It answers 0 for a tile that it does not know, such as one of 192 rows.
    return generator.in_order((c, _seconds(c, problem) or math.inf) for c in candidates)
