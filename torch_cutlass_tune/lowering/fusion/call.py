"""A fused kernel as a call in Inductor's generated code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch._inductor import config, ir
from torch._inductor.codegen.wrapper import can_match_buffer_size
from torch._inductor.virtualized import V

from ...runtime.table import Table
from ..nodes import CutlassGemm, Unfused
from ..ownership import is_annotated, is_owned
from ..symbols import Size


class FusedCall(CutlassGemm):
    """``also_writes`` are its outputs but the last.

    Like the pointwise kernel that it replaces, it writes over a side input that is read for the
    last time. Otherwise a fused gradient would raise the peak of memory. Only ``whole_sides``, the
    places of those that are not broadcast, may go so: no other tile reads what one tile writes.
    """

    def __init__(
        self,
        layout: Any,
        inputs: list[Any],
        table: Table,
        sizes: tuple[Size, ...],
        unfused: Unfused | None,
        whole_sides: Sequence[int],
        also_writes: Sequence[Any],
    ) -> None:
        super().__init__(layout, [*inputs, *also_writes], table, sizes, unfused)
        nothing = ir.NoneLayout(device=layout.device)
        self.mutation_outputs = [ir.MutationOutput(nothing, out, self) for out in also_writes]
        self._whole_sides = whole_sides

    def should_allocate(self) -> bool:
        return False  # it is left to `codegen`

    def codegen(self, wrapper: Any) -> None:
        V.graph.removed_buffers.discard(self.get_name())  # the kernel writes it, read or not
        # In C++, the unfused code has no way to keep a copy of the side.
        for index in () if self._unfused and V.graph.cpp_wrapper else self._whole_sides:
            if (buffer := self._dying_buffer(self.inputs[index], wrapper)) is not None:
                out = self.inputs[index].codegen_reference()
                if self._unfused and self.inputs[index].get_size() != self.get_size():
                    out += f".view({wrapper.codegen_python_shape_tuple(self.get_size())})"
                self.write_call(wrapper, out)
                wrapper.codegen_inplace_reuse(buffer, self)
                # Inductor drops a reuse that no line follows, even if the graph returns it.
                wrapper.writeline(f"{wrapper.comment} {self.get_name()} was written in place")
                return
        wrapper.codegen_allocation(self)
        super().codegen(wrapper)

    def _dying_buffer(self, side: Any, wrapper: Any) -> Any | None:
        """The buffer that ``side`` fills, if the graph owns it and needs it no longer."""
        graph, name = V.graph, side.get_name()
        node = graph.scheduler.name_to_node[self.get_operation_name()]
        buffers = [
            graph.graph_inputs_original.get(x.get_name()) or graph.get_buffer(x.get_name())
            for x in self.inputs
        ]
        own = [buffer for buffer in buffers if buffer.get_name() == name]
        is_alone = len(own) == 1 and all(
            type(buffer.get_output_spec()) is ir.FixedLayout
            and not buffer.get_inputs_that_alias_output()
            for buffer in buffers
        )
        layout = side.get_layout()
        lies_as_the_output = (
            layout.is_contiguous()
            and (layout.offset, layout.dtype) == (0, self.get_dtype())
            and side.get_numel() == self.get_numel()
            and not ir.is_unaligned(side)
        )
        is_dying = name in node.last_usage and is_owned(own[0])
        is_free = config.inplace_buffers and is_dying and wrapper.can_reuse(own[0])
        if is_alone and lies_as_the_output and is_free and not is_annotated(graph):
            return own[0] if can_match_buffer_size(own[0], self) else None
        return None
