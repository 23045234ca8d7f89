"""Every kernel, as the launcher would compile it for each chip at the papers' widths, within its limits."""

import re
import subprocess

import pytest
import torch
import triton

from refseg_fast.ops.cases import make_case, variants
from refseg_fast.ops.triton.cards import INTERPRETED, Card
from tests.triton_backend.recording import H100, launches_of
from tests.variants import WORD_VARIANTS

pytestmark = [
    pytest.mark.toolchain,
    pytest.mark.skipif(INTERPRETED, reason="the interpreter replaces the compiler"),
]

T4 = Card(capability=75, processors=40, shared_memory=64 * 1024)
RTX_3090 = Card(capability=86, processors=82, shared_memory=99 * 1024)
A100 = Card(capability=80, processors=108, shared_memory=163 * 1024)
# Each plan on the smallest card that gets it, and each family of tensor cores.
WITH_PRODUCTS = [
    (T4, "float32"),
    (T4, "float16"),
    (A100, "bfloat16"),
    (RTX_3090, "float16"),
    (RTX_3090, "tf32"),
    (H100, "bfloat16"),
    (H100, "float16"),
    (H100, "tf32"),
]
# The other kernels have one plan for all cards.
POINTWISE = [(T4, "float16"), (RTX_3090, "float32"), (H100, "bfloat16")]
# A thread's stack, beside the 1,020 bytes of its registers.
MOST_SPILLED_BYTES = 192


def spilled_bytes(compiled, folder):
    binary = folder / "kernel.cubin"
    binary.write_bytes(compiled.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


@pytest.mark.parametrize(
    ("variant", "card", "precision"),
    [
        pytest.param(variant, card, precision, id=f"{variant}-sm_{card.capability}-{precision}")
        for variant in variants("triton")
        for card, precision in (WITH_PRODUCTS if variant in WORD_VARIANTS else POINTWISE)
    ],
)
def test_fits_the_chip(variant, card, precision, tmp_path, request):
    dtype = torch.float32 if precision == "tf32" else getattr(torch, precision)
    assert card.refusal(dtype) is None
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    sizes = {"batch": 1, "words": 20, "rows": 70, "channels": variants()[variant].typical_shape.channels}
    case = make_case(variant, **sizes, word_mask=torch.ones(1, 20, dtype=torch.bool), dtype=dtype)
    for launch in launches_of(case, card):
        compiled = launch.compile(card)
        ptx = compiled.asm["ptx"]
        assert compiled.metadata.shared <= card.shared_memory_needed, launch.name
        assert spilled_bytes(compiled, tmp_path) <= MOST_SPILLED_BYTES, launch.name
        assert not re.search(r"\b(atom|red)\.", ptx), launch.name
        if "tt.dot" not in compiled.asm["ttir"]:
            continue
        uses_tensor_cores = card.has_tensor_cores and precision != "float32"
        assert bool(re.search(r"mma(\.sync|_async)", ptx)) == uses_tensor_cores, launch.name
        if card.has_tensor_cores and dtype != torch.float32:
            # Rows move 16 bytes at a time, and ahead of their use.
            assert "cp.async.cg" in ptx and "st.global.v4" in ptx, launch.name
