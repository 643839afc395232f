"""Writes a convolution over an image's separate patches as the one GEMM that it is.

cuDNN's tensor cores read channels in eights, so it first copies such an image into a padded one,
and then multiplies mostly zeros. Copying the patches into rows moves fewer bytes, and adds none.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ...core.epilogue import ROUNDINGS
from .aten_ops import dtype_of
from .flow import arguments_of, aten, is_contiguous, is_tensor, numel_of, shape_of, value_of
from .insertion import like
from .readings import is_static

_ALIGNMENT = 8


def patch_product(node: Node) -> Node | None:
    given = arguments_of(node)
    if not _embeds_patches(node, given):
        return None
    (n, *patch), (_, _, *grid) = shape_of(given["weight"]), shape_of(node)
    rows = _patches(node, given["input"], grid, patch[1:])
    a, weight = (_as_matrix(node, x, math.prod(patch)) for x in (rows, given["weight"]))
    product = like(node, aten.mm.default, a, like(node, aten.permute.default, weight, [1, 0]))
    if given["bias"]:  # Inductor too adds it to the rounded product
        product = like(node, aten.add.Tensor, product, given["bias"])
    product = like(node, aten.reshape.default, product, [-1, *grid, n])
    product = like(node, aten.permute.default, product, [0, -1, *range(1, 1 + len(grid))])
    result = like(node, aten.clone.default, product)
    result.meta["val"] = value_of(node)  # whose strides its readers may rely on
    return result


def _embeds_patches(node: Node, given: dict[str, Any]) -> bool:
    image, weight = given["input"], given["weight"]
    if not (is_tensor(image) and is_static(weight)) or dtype_of(node) not in ROUNDINGS:
        return False
    n, channels, *patch = shape_of(weight)
    is_dense = given["groups"] == 1 and not given["transposed"] and {*given["dilation"]} == {1}
    strides = [*given["stride"]]
    is_tiled = patch in (strides, strides * len(patch)) and {*given["padding"]} == {0}
    sizes = (*shape_of(image)[1:], *shape_of(node)[1:])
    is_known = all(type(x) is int for x in sizes) and not free_unbacked_symbols(value_of(image))
    gains = channels < _ALIGNMENT and n % _ALIGNMENT == 0 and math.prod(patch) > 1
    return is_dense and is_tiled and is_known and gains and 0 not in map(numel_of, (image, node))


def _patches(node: Node, image: Node, grid: Sequence[int], patch: Sequence[int]) -> Node:
    """By image and place in the grid, and then in the order of a filter's elements."""
    split = [-1, shape_of(image)[1]]
    for dim, (count, size) in enumerate(zip(grid, patch, strict=True), 2):
        image = like(node, aten.slice.Tensor, image, dim, 0, count * size)  # a rim is not read
        split += [count, size]
    order = [*range(0, len(split), 2), *range(1, len(split), 2)]
    return like(node, aten.permute.default, like(node, aten.reshape.default, image, split), order)


def _as_matrix(node: Node, tensor: Node, k: int) -> Node:
    if not is_contiguous(tensor):  # the other passes take every reshape for a view
        tensor = like(node, aten.clone.default, tensor, memory_format=torch.contiguous_format)
    matrix = like(node, aten.reshape.default, tensor, [-1, k])
    if k % _ALIGNMENT:
        matrix = like(node, aten.constant_pad_nd.default, matrix, [0, -k % _ALIGNMENT], 0)
    return matrix
