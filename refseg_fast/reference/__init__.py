"""The papers' equations as literal eager PyTorch: the oracle for the tests and the baseline for speed."""

import copy
from typing import Any, TypeVar

from torch import nn

from refseg_fast.reference import lscm, vlt

__all__ = ["twin"]

_Module = TypeVar("_Module", bound=nn.Module)

# Each reference class overrides `forward` in the fast class that is its base.
_TWINS: dict[Any, Any] = {cls.__base__: cls for cls in (*vlt.TWINS, *lscm.TWINS)}


def twin(module: _Module) -> _Module:
    """The reference form of a module or model. It shares the original's parameters and buffers."""
    result = copy.copy(module)
    result.__class__ = _TWINS.get(type(module), type(module))
    result._modules = {
        name: None if child is None else twin(child) for name, child in module._modules.items()
    }
    return result
