"""Random work after a GEMM, on data that shows any extra rounding: large offsets and outliers."""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F

M, N, K = 96, 128, 64


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


# Each takes the value so far, a row of offsets and a matrix with those offsets.
LINKS = {
    "row": lambda y, row, matrix: y + row,
    "matrix": lambda y, row, matrix: matrix + y,
    "scale": lambda y, row, matrix: y * 0.3,
    "half": lambda y, row, matrix: y * 0.5,
    "relu": lambda y, row, matrix: y.relu(),
    "silu": lambda y, row, matrix: F.silu(y + row),
    "cast": lambda y, row, matrix: (wide(y) + wide(row)).to(y.dtype),
    "there and back": lambda y, row, matrix: F.gelu(y + row.abs()) - row.abs(),
    "computed side": lambda y, row, matrix: y + (row + row.sin()) - row,
    "threshold": lambda y, row, matrix: torch.where(y + row > row, y, -y),
    "floor": lambda y, row, matrix: (y + row).floor() - row.floor(),
}
ENDS = {
    "nothing": lambda y, row: y,
    "softmax": lambda y, row: y.softmax(-1),
    "log_softmax": lambda y, row: y.log_softmax(-1),
    "layer_norm": lambda y, row: F.layer_norm(y, (N,)),
    "rms_norm": lambda y, row: F.rms_norm(y - row, (N,), eps=1e-6),
    "group_norm": lambda y, row: F.group_norm(y, 4),
    "variance": lambda y, row: wide(y).var(0),
    "centred": lambda y, row: y - y.mean(0),
    "sine": lambda y, row: y.sin(),
    "transposed": lambda y, row: y.T - row[:, None],
    "halves": lambda y, row: y[:, ::2] - y[:, 1::2],
    "also returned": lambda y, row: (y, F.layer_norm(y, (N,))),
    "also multiplied": lambda y, row: (y.T @ y, y.softmax(-1)),
}


@dataclass(frozen=True)
class HardCase:
    seed: int
    dtype: torch.dtype
    links: tuple[str, ...]
    end: str

    @classmethod
    def random(cls, seed):
        draw = random.Random(seed)
        links = draw.choices(list(LINKS), k=draw.randint(1, 3))
        dtype = draw.choice([torch.bfloat16, torch.float16])
        return cls(seed, dtype, tuple(links), list(ENDS)[seed % len(ENDS)])

    def inputs(self, device):
        generator = torch.Generator().manual_seed(self.seed)
        shapes = (M, K), (N, K), (N,), (N,), (M, N)
        x, w, bias, row, matrix = (torch.randn(shape, generator=generator) for shape in shapes)
        row += (30, 200, 1000)[self.seed % 3]
        if self.seed % 2:  # outlier channels, whose sums can pass float16's range
            x[:, 3] *= 20
            bias[5], row[5] = 8000, 60000
        return [t.to(device, self.dtype) for t in (x, w * K**-0.5, bias, row, matrix + row)]

    def __call__(self, x, w, bias, row, matrix):
        y = F.linear(x, w, bias)
        for link in self.links:
            y = LINKS[link](y, row, matrix)
        return ENDS[self.end](y, row)


def assert_as_exact_as_plain(actual, plain, exact):
    """At most 1.5 times the error of plain torch.compile, and finite wherever that is."""
    leaves = map(torch.utils._pytree.tree_leaves, (actual, plain, exact))
    for ours, theirs, right in zip(*leaves, strict=True):
        is_finite = theirs.isfinite() & right.isfinite()
        assert ours[is_finite].isfinite().all()
        our_error, their_error = ((x.double() - right)[is_finite].norm() for x in (ours, theirs))
        assert our_error <= 1.5 * their_error + 1e-6 * right[is_finite].norm()
