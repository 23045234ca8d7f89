"""The CUDA kernels as a backend."""

import torch

from refseg_fast.ops.backend import NativeBackend, Sizes, computed_once

# As in csrc/cuda/kernels.h.
MAX_WORDS = 64
MAX_CHANNELS = 2048


class CudaBackend(NativeBackend):
    name = "cuda"
    device_type = "cuda"

    def __init__(self) -> None:
        if torch.version.cuda is None:
            self.unusable = "this torch was built without CUDA"
        # Not is_available(), which starts the driver and so breaks CUDA in processes that are forked later.
        elif torch.cuda.device_count() == 0:
            self.unusable = "this machine has no CUDA device"
        else:
            super().__init__()

    def refusal(self, sizes: Sizes, device: torch.device, dtype: torch.dtype) -> str | None:
        if sizes.words > MAX_WORDS:
            return f"it takes at most {MAX_WORDS} words"
        if sizes.channels > MAX_CHANNELS:
            return f"it takes at most {MAX_CHANNELS} channels"
        return _device_refusal(device.index)


@computed_once
def _device_refusal(index: int) -> str | None:
    """Covers both a card that the build left out and a driver that is older than the build's toolkit."""
    library = torch.ops.refseg_fast_cuda
    failure = library.load_failure(index)
    if not failure:
        return None
    return f"its kernels, compiled for {library.architectures()}, do not load on cuda:{index}: {failure}"
