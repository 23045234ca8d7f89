"""Every private name of torch that the package uses, each for want of a public one.

tests/test_torch_private.py tries them all, and .ci/oldest-torch repeats that on the oldest supported torch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.utils import _pytree

# These take a fraction of the time of the public checks, which matters beside a kernel of ten microseconds.
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_jit_tracing = torch._C._is_tracing

# Between nested tuples, lists and dicts, and a list of their leaves with the structure.
flatten_tree, unflatten_tree = _pytree.tree_flatten, _pytree.tree_unflatten


def is_transforming() -> bool:
    """Whether a `torch.func` transform or a forward-mode derivative is under way."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_exporting() -> bool:
    """Whether `torch.export` or `torch.onnx.export` is tracing.

    In torch 2.11, `torch.compiler.is_exporting` is true under `torch.compile` too, so the flag behind it is
    read. In torch 2.16 the function is right, and the flag is gone.
    """
    if torch.compiler.is_compiling():
        return getattr(torch.compiler, "_is_exporting_flag", torch.compiler.is_exporting())
    return is_jit_tracing() and torch.onnx.is_in_onnx_export()


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module runs anything but its `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def write_count(tensor: Tensor) -> int:
    """Rises with each change in place, unless that goes through `.data`."""
    return tensor._version


def copy_together(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copies or casts dozens of tensors in each launch."""
    torch._foreach_copy_(list(targets), list(sources))


def register_collation(kind: type, collate: Callable[..., Any]) -> None:
    """Teaches a `DataLoader`'s default `collate_fn` a type, in the way that its documentation gives."""
    torch.utils.data._utils.collate.default_collate_fn_map[kind] = collate


def constant_when_compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without its import of the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def direct_call(overload: Any) -> Callable[..., Any]:
    """One of `torch.ops`, without the Python method that only passes its arguments on."""
    return overload._op


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its support for `torch.func`, which takes as long as a small kernel."""
    return super(torch.autograd.Function, function).apply  # type: ignore[arg-type,misc]
