"""A function's regions, found without Inductor's passes and without lowering."""

from types import SimpleNamespace

import torch
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.virtualized import V
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.utils._pytree import tree_map

from torch_cutlass_tune.kernels.cute.epilogue.program import Program
from torch_cutlass_tune.lowering.fusion import prepare
from torch_cutlass_tune.lowering.fusion.extract import Surroundings
from torch_cutlass_tune.lowering.fusion.flow import Flow, base_of, is_fusible
from torch_cutlass_tune.lowering.fusion.gemms import GemmNode
from torch_cutlass_tune.lowering.fusion.regions import find_regions
from torch_cutlass_tune.runtime import evaluate


class Traced:
    def __init__(self, function, *inputs):
        flat = lambda *args: function(*args)  # noqa: E731
        self.module = make_fx(flat, select_decomp_table(), tracing_mode="fake")(*inputs)
        self.module.graph.eliminate_dead_code()
        gemms = [*filter(None, map(GemmNode.of, self.module.graph.nodes))]
        with V.set_graph_handler(SimpleNamespace(user_visible_output_strides={})):
            prepare(self.module.graph, gemms, gemms)
        self.module.recompile()
        self.flow = Flow(self.module.graph)
        self.regions = find_regions(self.module.graph.nodes, self.flow, lambda _: True)
        self.inputs = inputs

    @property
    def region(self):
        (region,) = self.regions
        return region

    @property
    def epilogue(self):
        return self.region.traced_problem().epilogue

    @property
    def readers(self):
        return [kind for kind, _ in Program.of(self.region.traced_problem()).readers]

    @property
    def followed_by(self):
        return Surroundings(self.region, self.flow).sequel.outline().rpartition(" ")[0]

    def run(self):
        """With each value that a region writes taken from its epilogue."""
        stock = torch.fx.Interpreter(self.module, garbage_collect_values=False)
        stock.run(*self.inputs)
        written = {}
        for region in self.regions:
            outputs = [torch.full_like(stock.env[node], torch.nan) for node in region.written]
            evaluate.run(region.traced_problem(), [stock.env[x] for x in region.inputs], outputs)
            written |= dict(zip(region.written, outputs, strict=True))
        return torch.fx.Interpreter(self.module).run(*self.inputs, initial_env=written)

    def run_as_inductor(self, *, fused):
        """All values are carried in float32, and rounded only where they pass through memory."""
        regions = self.regions if fused else []
        writers = {node: region for region in regions for node in region.written}
        sides = {
            base_of(side.node) for region in regions for x in region.chains for side in x.sides
        }
        carried, inputs = {}, iter(self.inputs)

        def stored(node):
            return carried[node].to(node.meta["val"].dtype)

        for node in self.module.graph.nodes:
            if node.op == "output":
                return map_arg(node.args[0], stored)
            if node.op == "placeholder":
                carried[node] = next(inputs)
            elif region := writers.get(node):
                values = (x.meta["val"] for x in region.written)
                outputs = [torch.empty(x.shape, dtype=x.dtype) for x in values]
                evaluate.run(region.traced_problem(), list(map(stored, region.inputs)), outputs)
                carried[node] = outputs[region.written.index(node)]
            else:
                read = carried.__getitem__ if is_fusible(node) else stored
                args, kwargs = tree_map(_widened, map_arg((node.args, node.kwargs), read))
                carried[node] = node.target(*args, **kwargs)
                if node in sides or not is_fusible(node):
                    carried[node] = stored(node)


def _widened(argument):
    if getattr(argument, "dtype", argument) not in (torch.bfloat16, torch.float16):
        return argument
    return argument.float() if isinstance(argument, torch.Tensor) else torch.float32
