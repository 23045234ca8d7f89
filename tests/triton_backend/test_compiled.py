"""Every kernel, as the launcher would compile it for each chip, within that chip's limits."""

import importlib
import pkgutil
import re
import subprocess

import pytest
import torch
import triton

import refseg_fast.ops.triton as package
from refseg_fast.ops.triton.cards import INTERPRETED, Card
from refseg_fast.ops.triton.launch import Kernel
from refseg_fast.ops.triton.plans import plans_for

pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter replaces the compiler")

CARDS = [
    Card(capability=75, processors=40, shared_memory=64 * 1024),
    Card(capability=80, processors=108, shared_memory=163 * 1024),
    Card(capability=86, processors=82, shared_memory=99 * 1024),
    Card(capability=90, processors=132, shared_memory=227 * 1024),
]
PRECISIONS = {
    "float32": (torch.float32, False),
    "tf32": (torch.float32, True),
    "bfloat16": (torch.bfloat16, False),
    "float16": (torch.float16, False),
}
KERNELS = {
    value.name: value
    for module in pkgutil.iter_modules(package.__path__)
    for value in vars(importlib.import_module(f"{package.__name__}.{module.name}")).values()
    if isinstance(value, Kernel)
}
# A thread's stack, beside the 1,020 bytes of its registers.
MOST_SPILLED_BYTES = 192


def spilled_bytes(compiled, folder):
    binary = folder / "kernel.cubin"
    binary.write_bytes(compiled.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(
    ("card", "precision"),
    [
        pytest.param(card, precision, id=f"sm_{card.capability}-{precision}")
        for card in CARDS
        for precision in PRECISIONS
        if card.has_tensor_cores or precision != "bfloat16"
    ],
)
def test_fits_the_chip(card, precision, name, tmp_path):
    dtype, allow_tf32 = PRECISIONS[precision]
    assert card.refusal(dtype) is None
    kernel = KERNELS[name]
    plan = getattr(plans_for(card, dtype, allow_tf32), kernel.plan_name)
    compiled = kernel.compile(card.capability, dtype, plan)
    assert compiled.metadata.shared <= card.shared_memory_needed
    assert spilled_bytes(compiled, tmp_path) <= MOST_SPILLED_BYTES

    ptx = compiled.asm["ptx"]
    assert not re.search(r"\b(atom|red)\.", ptx)
    if kernel.plan_name == "merge":
        return
    assert bool(re.search(r"mma(\.sync|_async)", ptx)) == (card.has_tensor_cores and precision != "float32")
    if card.has_tensor_cores and dtype != torch.float32:
        # Rows move 16 bytes at a time, and ahead of their use. Only word attention's weights are scalar.
        assert "cp.async.cg" in ptx
        assert "st.global.v4" in ptx
        assert kernel.plan_name == "word_attention" or not re.search(r"(ld|st)\.global\S*\.b16", ptx)
