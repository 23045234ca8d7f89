import pytest
import torch

from refseg_fast.ops.registry import BACKENDS


@pytest.fixture(autouse=True)
def needs_gpu():
    if not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(params=["cuda", "triton"])
def gpu_backend(request, needs_gpu):
    """The name of each GPU backend that this machine can use."""
    backend = BACKENDS[request.param]
    if backend.unusable or backend.device_type != "cuda":
        pytest.skip(backend.unusable or f"{backend.name} is interpreted on the CPU")
    return backend.name
