"""A script that knows nothing of us: two training steps of an MLP, under DDP if it is a rank."""

import json
import os
import sys

import torch
import torch.distributed as dist


class Mlp(torch.nn.Module):  # under DDP, Dynamo would pass over a Sequential
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(768, 3072), torch.nn.Linear(3072, 768)

    def forward(self, x):
        return self.down(torch.nn.functional.gelu(self.up(x)))


torch.manual_seed(0)
model = eager = Mlp().cuda().bfloat16()
x = torch.randn(4096, 768, device="cuda", dtype=torch.bfloat16)
if "RANK" in os.environ:
    home = os.path.join(sys.argv[1], os.environ["RANK"])
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(home, "inductor")
    os.environ["TORCHINDUCTOR_CUTLASS_TUNE_CACHE_DIR"] = os.path.join(home, "cache")
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)

compiled = torch.compile(model, options={"max_autotune_gemm": True})
compiled(x).sum().backward()
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
    (y := compiled(x)).sum().backward()
    torch.cuda.synchronize()
with torch.no_grad():
    torch.testing.assert_close(y, eager(x), rtol=0.02, atol=0.02)

backend = sys.modules["torch_cutlass_tune"]
facts = {
    "kernels": sorted({e.name for e in profile.events() if e.name.startswith("cutlass_tune_")}),
    "choices": [[str(d.problem), d.choice] for d in backend.decisions()],
    "reasons": [decision.reason for decision in backend.decisions()],
    "builds": backend.stats().builds,
    "timings": backend.stats().timings,
}
with open(os.path.join(sys.argv[1], f"{os.environ.get('RANK', 'alone')}.json"), "w") as file:
    json.dump(facts, file)
