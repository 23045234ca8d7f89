"""When the backend runs, and what it says when it does not."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import refseg_fast.ops.triton as package
from refseg_fast import ops
from refseg_fast.ops.backend import Sizes
from refseg_fast.ops.registry import BACKENDS
from refseg_fast.ops.triton.cards import Card


def test_importing_loads_no_triton_and_a_hidden_gpu_is_explained():
    program = """
import sys, torch
before = set(sys.modules)
from refseg_fast.ops.registry import BACKENDS
print(BACKENDS["triton"].unusable)
assert not {"triton", "torch._dynamo"} & (set(sys.modules) - before)
assert not torch.cuda.is_initialized()
"""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    root = Path(__file__).parents[2]
    reason = subprocess.check_output([sys.executable, "-c", program], cwd=root, env=environment, text=True)
    assert reason.strip() in ("no CUDA device is visible", "this torch was built without CUDA")


@pytest.mark.parametrize(
    ("card", "dtype", "reason"),
    [
        (Card(70, 80, 96 * 1024), torch.float32, "needs sm_75"),
        (Card(75, 40, 64 * 1024), torch.bfloat16, "bfloat16 needs sm_80"),
        (Card(86, 82, 48 * 1024), torch.float16, "shared memory"),
        (Card(86, 82, 99 * 1024), torch.bfloat16, None),
    ],
)
def test_the_default_passes_over_a_card_that_does_not_fit(card, dtype, reason, monkeypatch):
    backend = BACKENDS["triton"]
    monkeypatch.setattr(package, "_machine_refusal", lambda: None)
    monkeypatch.setattr(package, "_card_refusal", lambda index, dtype: card.refusal(dtype))
    monkeypatch.setattr(backend, "device_type", "cuda")
    monkeypatch.setattr(backend, "dtypes", (dtype,))
    monkeypatch.setattr(backend, "needs_trial", False)
    with torch._subclasses.FakeTensorMode():
        rows = torch.empty(1, 4, 8, dtype=dtype, device="cuda")
        assert (ops.backend_for("unit_length", rows) == "triton") == (reason is None)
    assert reason is None or reason in backend.refusal(Sizes(1, 1, 4, 8), rows.device, dtype)
