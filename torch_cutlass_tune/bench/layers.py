"""The GEMMs that sweeps time. The random ones are the same in every run."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import replace

from ..core.epilogue import Epilogue, Input, Output
from ..core.problem import Problem
from ..offline.workloads import load_cases
from ..search.shares import weight_us

RANDOM_LAYERS, VARIED_LAYERS = 30, 72

_LONGEST_US = 500  # of a varied layer, to keep its sweep short
_FEWEST_TRAINING_ROWS = 256

_GELU = (  # of the product plus a bias, which is step 3
    *("product 0", "side 0", "add 0 1", "bfloat16 2", "constant 0.5", "mul 3 4"),
    *("constant 0.70710678", "mul 3 6", "erf 7", "constant 1.0", "add 8 9", "mul 5 10"),
)
_GELU_GRADIENT = (  # the product times the slope at the side input
    *("product 0", "side 0", "constant 0.70710678", "mul 1 2", "erf 3", "constant 1.0", "add 4 5"),
    *("constant 0.5", "mul 6 7", "mul 1 1", "constant -0.5", "mul 9 10", "exp 11"),
    *("constant 0.39894228", "mul 12 13", "mul 1 14", "add 8 15", "mul 0 16"),
)
_RESIDUAL = ("product 0", "side 0", "add 0 1", "bfloat16 2", "side 1", "add 3 4")
_SWIGLU = (
    *("product 0", "bfloat16 0", "neg 1", "exp 2", "constant 1.0", "add 3 4", "div 1 5"),
    *("product 1", "bfloat16 7", "mul 6 8"),
)


def workload_layers() -> list[Problem]:
    """The benchmark's ``decode``, ``large`` and ``short_k`` classes."""
    return [Problem.linear(c.m, c.n, c.k) for c in load_cases() if c.op == "linear"]


def random_layers() -> list[Problem]:
    """Log-uniform sizes: M from 8 to 16384, and N and K from 512 to 16384 in steps of 64."""
    return list(itertools.islice(_linear_layers(seed=0), RANDOM_LAYERS))


def varied_layers() -> list[Problem]:
    """Fused, 8-bit and gradient GEMMs in turns, each made from a random layer."""
    layers = (layer for layer in _linear_layers(seed=1) if weight_us(layer) <= _LONGEST_US)
    in_training = (layer for layer in layers if layer.m >= _FEWEST_TRAINING_ROWS)
    kinds: list[tuple[Callable[[Problem], Problem], Iterator[Problem]]] = [
        (lambda p: _fused(p, _GELU, [_bias(p)]), layers),
        (lambda p: _fused(p, _RESIDUAL, [_bias(p), _matrix(p)]), layers),
        (_swiglu, layers),
        (_fp8, layers),
        (_int8, layers),
        (lambda p: _fused(p, _GELU, [_bias(p)], also_stored=3), in_training),
        (_gelu_gradient, in_training),
        (lambda p: p.gradients()[0], in_training),
        (lambda p: p.gradients()[1], in_training),
    ]
    turns = itertools.islice(itertools.cycle(kinds), VARIED_LAYERS)
    return [make(next(source)) for make, source in turns]


def _linear_layers(seed: int) -> Iterator[Problem]:
    uniform = random.Random(seed).uniform

    def size(lowest: int, highest: int) -> int:
        return round(2 ** uniform(lowest, highest))

    while True:
        yield Problem.linear(size(3, 14), 64 * size(3, 8), 64 * size(3, 8))


def _fused(
    layer: Problem, steps: tuple[str, ...], sides: list[Input], also_stored: int | None = None
) -> Problem:
    stored = [len(steps) - 1] if also_stored is None else [also_stored, len(steps) - 1]
    outputs = tuple(Output(layer.dtype, (step,)) for step in stored)
    return replace(layer, epilogue=Epilogue(steps, tuple(sides), outputs))


def _bias(layer: Problem) -> Input:
    return Input(layer.dtype, (0, 0, 1), layer.m)


def _matrix(layer: Problem) -> Input:
    return Input(layer.dtype, (0, layer.n, 1), layer.m)


def _swiglu(layer: Problem) -> Problem:
    second = Input(layer.dtype, layer.b.strides, layer.k)
    outputs = (Output(layer.dtype, (len(_SWIGLU) - 1,)),)
    return replace(layer, epilogue=Epilogue(_SWIGLU, (), outputs, second))


def _gelu_gradient(layer: Problem) -> Problem:
    of_input, _ = layer.gradients()
    return _fused(of_input, _GELU_GRADIENT, [_matrix(of_input)])


def _fp8(layer: Problem) -> Problem:
    scales = [Input("float32", strides, layer.m) for strides in ((0, 1, 0), (0, 0, 1))]
    epilogue = Epilogue.of_op(scales, None, 1, 1, "bfloat16")
    return replace(layer, op="scaled_mm", dtype="float8_e4m3fn", epilogue=epilogue)


def _int8(layer: Problem) -> Problem:
    epilogue = Epilogue.of_op((), None, 1, 1, "int32")
    return replace(layer, op="int_mm", dtype="int8", epilogue=epilogue)
