"""On a torch that does not fit our patches, the backend stays off and compiles still work."""

import pytest

from tests.helpers import run_python
from torch_cutlass_tune import lowering
from torch_cutlass_tune.lowering.patches import table
from torch_cutlass_tune.lowering.patches.patch import Patch, PatchError, apply


class Target:
    def method(self, x, y=2):
        return x * y

    @classmethod
    def of_class(cls, x):
        return cls, x


OWNER = f"{__name__}:Target"


def test_every_patch_fits_this_torch():
    assert lowering.install() is None
    for patch in table.FOR_PYTEST:
        patch.prepared()


def test_a_wrapper_gets_the_stock_function_and_keeps_its_kind(monkeypatch):
    for name in ("method", "of_class"):
        monkeypatch.setattr(Target, name, vars(Target)[name])
    apply(
        [
            Patch(OWNER, "method", lambda stock, self, x, **rest: stock(self, x + 1, **rest)),
            Patch(OWNER, "of_class", lambda stock, cls, x: stock(cls, -x)),
        ]
    )
    assert (Target().method(x=1, y=3), Target.of_class(1)) == (6, (Target, -1))


@pytest.mark.parametrize(
    ("patch", "fault"),
    [
        (Patch(OWNER, "gone", lambda stock: None), "Target.gone is missing"),
        (Patch("no_such_module", "method", lambda stock: None), "is missing"),
        (Patch(OWNER, "method", lambda stock, self, y, *rest: None), "another signature"),
        (Patch(OWNER, "method", lambda stock, self, x: None), "another signature"),
    ],
)
def test_one_patch_that_does_not_fit_keeps_all_out(patch, fault):
    with pytest.raises(PatchError, match=fault):
        apply([Patch(OWNER, "of_class", lambda stock, cls, x: None), patch])
    assert Target.of_class(1) == (Target, 1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            "stock = utils._use_autotune_backend\n"
            "utils._use_autotune_backend = lambda name: stock(name)",
            "_use_autotune_backend has another signature",
        ),
        ("import torch._inductor.compile_fx\ndel utils.restore_stdout_stderr", "restore_stdout"),
    ],
    ids=["a signature", "an import"],
)
def test_on_another_torch_there_is_one_warning_and_the_compile_works(change, cause):
    script = f"""
import logging, sys, torch
from torch._inductor import utils
logging.basicConfig(stream=sys.stdout)
{change}
import torch_cutlass_tune as tune
tune.enable()
tune.enable()
options = {{"max_autotune_gemm": True, "max_autotune_gemm_backends": "ATEN,CUTLASS"}}
a = torch.randn(64, 64).bfloat16()
assert torch.equal(torch.compile(lambda a: a @ a, options=options)(a), a @ a)
assert tune.decisions() == []
"""
    output = run_python(script)
    assert output.count("the backend stays off") == 1
    assert cause in output
