"""A card or driver that cannot load the kernels is refused, with the driver's reason."""

from types import SimpleNamespace

import torch

from refseg_fast.ops import cuda


def test_each_device_is_asked_once(monkeypatch):
    asked = []
    library = SimpleNamespace(
        load_failure=lambda index: asked.append(index) or ["", "no kernel image is available"][index],
        architectures=lambda: "90-real",
    )
    monkeypatch.setattr(torch.ops, "refseg_fast_cuda", library)
    cuda._ask_driver.cache_clear()
    try:
        words = [SimpleNamespace(shape=(1, 2, 3), device=torch.device("cuda", i)) for i in (0, 1, 1)]
        fits, *refused = [cuda.CudaBackend().refusal("gather", [tensor]) for tensor in words]
    finally:
        cuda._ask_driver.cache_clear()
    assert fits is None
    assert set(refused) == {
        "its kernels, compiled for 90-real, do not load on cuda:1: no kernel image is available"
    }
    assert asked == [0, 1]
