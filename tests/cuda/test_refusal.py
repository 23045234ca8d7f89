"""A card or driver that cannot load the kernels is refused, with the driver's reason."""

from types import SimpleNamespace

import torch

from refseg_fast.ops import cuda
from refseg_fast.ops.backend import Sizes


def test_each_device_is_asked_once(monkeypatch):
    asked = []
    library = SimpleNamespace(
        load_failure=lambda index: asked.append(index) or ["", "no kernel image is available"][index - 70],
        architectures=lambda: "90-real",
    )
    monkeypatch.setattr(torch.ops, "refseg_fast_cuda", library)
    # Answers are kept for the process, so these are devices that no machine has.
    devices = [torch.device("cuda", index) for index in (70, 71, 71)]
    fits, *refused = [cuda.CudaBackend().refusal(Sizes(1, 2, 3, 4), d, torch.float32) for d in devices]
    assert fits is None
    assert set(refused) == {
        "its kernels, compiled for 90-real, do not load on cuda:71: no kernel image is available"
    }
    assert asked == [70, 71]
