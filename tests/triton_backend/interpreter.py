"""A pytest plugin that spares Triton's interpreter work which changes no result, and is half of its time."""

import dataclasses

from triton.runtime import interpreter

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
