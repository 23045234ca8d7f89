"""The launches that the Triton backend would make on a card, and their compilation, both without a GPU."""

import contextlib
import types
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from refseg_fast.ops.registry import BACKENDS
from refseg_fast.ops.triton import cards
from refseg_fast.ops.triton.cards import Card

H100 = Card(capability=90, processors=132, shared_memory=227 * 1024)
_run = JITFunction.run


class Launch(NamedTuple):
    function: JITFunction
    programs: int
    arguments: tuple
    options: dict

    @property
    def name(self):
        return self.function.__name__

    @property
    def tensors(self):
        return [argument for argument in self.arguments if torch.is_tensor(argument)]

    def compile(self, card):
        """As Triton's launcher would, with what it deduces from the arguments."""
        driver = types.SimpleNamespace(
            get_current_device=lambda: card.capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", card.capability, 32),
        )
        with mock.patch.object(type(triton.runtime.driver), "active", driver):
            return _run(self.function, *self.arguments, grid=(self.programs,), warmup=True, **self.options)


@contextlib.contextmanager
def recording(card=H100, device_type="cpu"):
    """Within it the backend takes tensors of `device_type`, and computes nothing."""
    launches = []

    def record(function, *arguments, grid, warmup, **options):
        launches.append(Launch(function, grid[0], arguments, options))

    with (
        mock.patch.object(JITFunction, "run", record),
        mock.patch.object(cards, "card_of", lambda index: card),
        mock.patch.multiple(
            "refseg_fast.ops.triton", _machine_refusal=lambda: None, _card_refusal=lambda *_: None
        ),
        mock.patch.object(BACKENDS["triton"], "device_type", device_type),
        mock.patch.object(torch.cuda, "device", lambda index: contextlib.nullcontext()),
    ):
        yield launches


def launches_of(case, card=H100):
    """Forward and backward."""
    grads = case.random_grads()
    with recording(card) as launches:
        case.run("triton", grads)
    return launches
