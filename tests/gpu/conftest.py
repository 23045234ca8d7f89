import pytest
import torch

from refseg_fast._native import bindings
from refseg_fast.ops.registry import BACKENDS


@pytest.fixture(autouse=True)
def needs_gpu():
    if not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(params=["cuda", "triton"])
def gpu_backend(request, needs_gpu):
    """The name of each GPU backend that was built here."""
    backend = BACKENDS[request.param]
    if backend.device_type != "cuda":
        pytest.skip(f"{backend.name} is interpreted on the CPU")
    if backend.name == "cuda" and bindings().cuda_absent:
        pytest.skip(bindings().cuda_absent)
    assert backend.unusable is None, "a backend that was built must load"
    return backend.name
