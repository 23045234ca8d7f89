"""Each of torch's private names that the package relies on still does its job, and no other file has one."""

import re
from pathlib import Path

import pytest
import torch

import refseg_fast
from refseg_fast import _torch_private as private


def test_modes():
    assert not private.is_any_autocast_enabled() and not private.is_transforming()
    with torch.autocast("cpu"):
        assert private.is_any_autocast_enabled()
    assert torch.func.vmap(lambda x: x + private.is_transforming())(torch.zeros(1)) == 1
    with torch.autograd.forward_ad.dual_level():
        assert private.is_transforming()
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(1)
    assert private.is_fake(fake) and not private.is_fake(torch.ones(1))


def test_every_kind_of_hook_is_seen():
    layer = torch.nn.Linear(1, 1)
    for kind in ("forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"):
        for register in (
            getattr(layer, f"register_{kind}"),
            getattr(torch.nn.modules.module, f"register_module_{kind}"),
        ):
            with register(print):
                assert private.has_hooks(layer)
            assert not private.has_hooks(layer)


def test_changes_in_place_are_counted():
    tensor = torch.zeros(1)
    assert private.write_count(tensor) < private.write_count(tensor.add_(1))


def test_copies_cast():
    targets = [torch.empty(2, dtype=torch.bfloat16), torch.empty(1, dtype=torch.bfloat16)]
    private.copy_together(targets, [torch.tensor([1.0, 2.0]), torch.tensor([3.0])])
    assert torch.cat(targets).tolist() == [1, 2, 3]


def test_a_constant_is_not_traced():
    constant = private.constant_when_compiled(lambda: Path(__file__).exists())
    assert torch.compile(lambda x: x + constant(), backend="eager", fullgraph=True)(torch.zeros(1)) == 1


def test_a_direct_call_is_the_operator():
    assert private.direct_call(torch.ops.aten.neg.default)(torch.ones(1)) == -1
    assert not private.is_jit_tracing()


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_trace_is_seen():
    seen = []
    torch.jit.trace(lambda x: seen.append(private.is_jit_tracing()) or -x, torch.ones(1), check_trace=False)
    assert seen == [True] and not private.is_jit_tracing()


def test_a_direct_apply_is_differentiable():
    class Doubled(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, values: values * 2)

    leaf = torch.ones(1, requires_grad=True)
    assert torch.autograd.grad(private.direct_apply(Doubled)(leaf), leaf) == (2,)


def test_no_other_file_names_one():
    package = Path(refseg_fast.__file__).parent
    named = {
        p.name
        for p in package.rglob("*.py")
        if re.search(r"\b(torch|triton)(\.\w+)*\._[a-zA-Z]", p.read_text())
    }
    assert named == {"_torch_private.py"}


@pytest.mark.parametrize("strict", [False, True])
def test_exporting_is_told_from_compiling(strict):
    class Marked(torch.nn.Module):
        def forward(self, x):
            return x + int(private.is_exporting())

    zero = torch.zeros(1)
    assert Marked()(zero) == torch.compile(Marked(), backend="eager", fullgraph=True)(zero) == 0
    assert torch.export.export(Marked(), (zero,), strict=strict).module()(zero) == 1


def test_trees():
    leaves, structure = private.flatten_tree((1, {"a": [None, 2]}))
    assert leaves == [1, None, 2] and private.unflatten_tree([3, 4, 5], structure) == (3, {"a": [4, 5]})
