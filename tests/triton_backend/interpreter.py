"""A pytest plugin that mends two faults of Triton's interpreter, and spares it needless work."""

import dataclasses

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from refseg_fast.ops.registry import BACKENDS

# It repeats all integer arithmetic in 64 bits, for assertions that it then ignores outside debug mode.
_builder = interpreter.interpreter_builder
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)

# It patches the whole language again on every call of a helper. Once a launch and module is enough.
_patched_modules = set()
_launch, _call_helper = interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__


def launch(self, *arguments, **options):
    _patched_modules.clear()
    return _launch(self, *arguments, **options)


def call_helper(self, *arguments, **options):
    if self.fn.__module__ in _patched_modules:
        return self.rewrite()(*arguments, **options)
    _patched_modules.add(self.fn.__module__)
    return _call_helper(self, *arguments, **options)


interpreter.GridExecutor.__call__ = launch
interpreter.InterpretedFunction.__call__ = call_helper


# It labels a comparison with its operands' type, and so broadcasts it as integers, which no load takes.
_splat = interpreter.InterpreterBuilder.create_splat


def splat(self, block_type, scalar):
    if scalar.data.dtype == np.bool_:
        scalar = interpreter.TensorHandle(scalar.data, tl.int1)
    return _splat(self, block_type, scalar)


interpreter.InterpreterBuilder.create_splat = splat


# It keeps bfloat16 as 16-bit integers, which it truncates to, and multiplies as if they were numbers.
_cast, _dot = interpreter.InterpreterBuilder.cast_impl, interpreter.InterpreterBuilder.create_dot


def widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    values = torch.from_numpy(np.array(handle.data).view(np.int16)).view(torch.bfloat16)
    return interpreter.TensorHandle(values.float().numpy(), tl.float32)


def cast(self, source, target):
    if target.scalar != tl.bfloat16:
        return _cast(self, widened(source), target)
    rounded = torch.from_numpy(np.array(source.data)).bfloat16()
    return interpreter.TensorHandle(rounded.view(torch.int16).numpy().view(np.uint16), tl.bfloat16)


interpreter.InterpreterBuilder.cast_impl = cast
interpreter.InterpreterBuilder.create_dot = lambda self, a, b, *rest: _dot(
    self, widened(a), widened(b), *rest
)
BACKENDS["triton"].dtypes += (torch.bfloat16,)
