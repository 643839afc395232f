"""The layers whose decisions tests/data/export_from_0cabcf8.json.gz holds.

That release tuned them on an H200 with these settings, and wrote the file with `export`.
"""

import torch
import torch.nn.functional as F

SETTINGS = {
    "max_autotune_gemm": True,
    "max_autotune_gemm_backends": "ATEN,CUTLASS",
    "cutlass_max_profiling_configs": 2,
    "shape_padding": False,
}


def layers(few, wide, x, w, bias, gate, up):
    gated = F.silu(F.linear(x, gate)) * F.linear(x, up)
    return F.linear(few, wide), F.gelu(F.linear(x, w, bias)), gated


def inputs(device):
    shapes = (16, 4096), (2048, 4096), (4096, 256), (1024, 256), (1024,), (512, 256), (512, 256)
    return [(torch.randn(shape, device=device) / 8).bfloat16() for shape in shapes]
