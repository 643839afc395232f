"""Writes some ops as the GEMMs that they stand for, so that those can be tuned and fused.

Inductor turns a GEMM with an int8 weight into ``_weight_int8pack_mm``, whose CUDA kernel takes as
long for each row as for the first. Written out, its fallback is cuBLAS.

``F.scaled_mm`` gives ``_scaled_mm_v2``, which runs the same kernels as ``_scaled_mm``.

Under max-autotune, Inductor makes ``a @ b + c @ d`` an op of its own.

A convolution may be a patch embedding, which ``patch_embeddings`` writes out.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from ...core.calls import SCALES, Call, block_scales
from ...core.epilogue import ROUNDINGS
from ...core.problem import Gpu
from ...core.weights import BLOCK
from ...search import generator
from ...system import devices
from ..caches import compile_settings
from ..symbols import at
from .aten_ops import dtype_of
from .flow import arguments_of, aten, is_tensor, layout_of, numel_of, shape_of, substitute, value_of
from .insertion import CAST, like
from .patch_embeddings import patch_product
from .readings import is_static
from .weights import is_widened, transposed

# The names of the lowerings that Inductor's patterns leave in the graph.
_INT8_PATTERN, _SUM_PATTERN = "woq_int8", "mm_plus_mm"

# Values of torch's ScalingType.
_TENSOR, _ROW, _RUN, _SQUARE = 0, 1, 4, 5
_BLOCK_SHAPES = {(_RUN, _SQUARE): (1, BLOCK), (_RUN, _RUN): (1, 1), (_SQUARE, _RUN): (BLOCK, 1)}


def write_out(graph: Graph) -> None:
    for node in list(graph.nodes):
        pattern = getattr(getattr(node.target, "func", None), "__name__", None)
        if pattern == _INT8_PATTERN or node.target is aten._weight_int8pack_mm.default:
            write = _int8_product
        elif pattern == _SUM_PATTERN:
            write = _sum_of_products
        elif node.target is aten._scaled_mm_v2.default:
            write = _scaled_product
        elif node.target is aten.convolution.default:
            write = patch_product
        else:
            continue
        if is_tensor(node) and isinstance(devices.gpu_of(value_of(node).device), Gpu):
            with graph.inserting_before(node):
                new = write(node)
            if new:
                substitute(node, new)
                graph.erase_node(node)


def _sum_of_products(node: Node) -> Node | None:
    """Unless nothing makes up for the addition, which Inductor's op does for free."""
    settings, gpu = compile_settings(), devices.gpu_of(value_of(node).device)
    pairs: list[Any] = [[node.kwargs[f"mat{place}"] for place in x] for x in ((1, 2), (3, 4))]
    may_gain = settings.fuse_epilogues or any(is_widened(b) for _, b in pairs)
    if not may_gain or isinstance(gpu, str) or dtype_of(node) not in ROUNDINGS:
        return None
    for a, b in pairs:
        problem = Call("mm", dtype_of(node)).product(layout_of(a), layout_of(b)).resized(at())
        if generator.refusal(
            replace(problem, epilogue=problem.full_epilogue), gpu, settings.search
        ):
            return None
    return like(node, aten.add.Tensor, *(like(node, aten.mm.default, *x) for x in pairs))


def _int8_product(node: Node) -> Node | None:
    named = [*map(node.kwargs.get, ("x", "weight", "scales"))]
    arguments: Any = named if node.kwargs else node.args
    if len(arguments) != 3 or not _is_sound(*arguments):
        return None
    x, weight, scales = arguments
    (n, k), leading = shape_of(weight), shape_of(x)[:-1]
    if shape_of(node) != (*leading, n):
        return None
    wide = like(node, CAST, weight, torch.float32)
    wide = like(node, aten.mul.Tensor, wide, like(node, aten.reshape.default, scales, [-1, 1]))
    b = like(node, aten.permute.default, like(node, CAST, wide, value_of(x).dtype), [1, 0])
    if len(leading) == 1:
        return like(node, aten.mm.default, x, b)
    product = like(node, aten.mm.default, like(node, aten.reshape.default, x, [-1, k]), b)
    sizes = [
        size if type(size) is int else like(node, aten.sym_size.int, x, place)
        for place, size in enumerate(leading)
    ]
    return like(node, aten.reshape.default, product, [*sizes, n])


def _is_sound(x: Any, weight: Any, scales: Any) -> bool:
    if not (is_tensor(x) and is_static(weight) and is_static(scales)) or numel_of(x) == 0:
        return False
    if dtype_of(x) not in ROUNDINGS or dtype_of(weight) != "int8" or len(shape_of(weight)) != 2:
        return False
    n, k = shape_of(weight)
    return shape_of(x)[-1:] == (k,) and shape_of(scales) in ((n,), (1,), ())


def _scaled_product(node: Node) -> Node | None:
    given = arguments_of(node)
    recipes = (*given["recipe_a"], *given["recipe_b"])
    is_swizzled = any((*given["swizzle_a"], *given["swizzle_b"]))
    if len(recipes) != 2 or is_swizzled or given.get("contraction_dim"):
        return None
    nodes = {"a": given["self"], "b": given["mat2"], **{x: given[x][0] for x in SCALES}}
    nodes |= {"bias": bias} if (bias := given.get("bias")) else {}
    layouts = {role: layout_of(x) for role, x in nodes.items()}
    (m, k), n = layouts["a"].shape, layouts["b"].shape[1]
    shapes = tuple(layouts[role].shape for role in SCALES)

    turned = []
    if recipes in _BLOCK_SHAPES:
        # Else the scales of square blocks are padded, which `_scaled_mm` cannot be told.
        if k % (4 * BLOCK) != 0 or any(len(shape) != 2 for shape in shapes):
            return None
        turned = [x for x, own, y in zip(SCALES, recipes, (_SQUARE, _RUN), strict=True) if own == y]
        layouts |= {role: transposed(layouts[role]) for role in turned}
        groups = block_scales(layouts)
        is_known = groups and (groups.height, groups.width) == _BLOCK_SHAPES[recipes]
    elif recipes == (_TENSOR, _TENSOR):
        is_known = shapes in (((), ()), ((1, 1), (1, 1)))
    else:
        is_known = recipes == (_ROW, _ROW) and shapes == ((m, 1), (1, n))
    if not is_known or Call("scaled_mm", dtype_of(node)).refusal(layouts):
        return None

    nodes |= {role: like(node, aten.permute.default, nodes[role], [1, 0]) for role in turned}
    tensors = map(nodes.get, ("a", "b", *SCALES, "bias"))
    options = None, value_of(node).dtype, bool(given.get("use_fast_accum"))
    product = node.graph.call_function(aten._scaled_mm.default, (*tensors, *options))
    product.meta = dict(node.meta)  # torch's own check of the shapes could add guards
    return product
