from hypothesis import strategies as st

from torch_cutlass_tune.core.decision import SWIZZLES
from torch_cutlass_tune.core.problem import Problem
from torch_cutlass_tune.core.settings import Search

_widths = st.integers(1, 2000).map(lambda eighths: 8 * eighths)

problems = st.builds(Problem.linear, st.integers(1, 20000), _widths, _widths)
swizzle_lists = st.lists(st.sampled_from(SWIZZLES), min_size=1, max_size=6).map(tuple)
searches = st.builds(
    Search,
    cap=st.none() | st.integers(1, 60),
    swizzles=swizzle_lists,
    families=st.sampled_from([None, ("collective",), ("collective", "cute")]),
    level=st.integers(1, 3),
    basin_probes=st.booleans(),
    max_refine_iters=st.integers(0, 5),
    runoff=st.booleans(),
)
