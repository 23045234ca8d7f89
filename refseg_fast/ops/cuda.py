"""The CUDA kernels as a backend."""

from collections.abc import Sequence
from typing import Any

import torch

from refseg_fast.ops.backend import NativeBackend, machine_fact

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

    def refusal(self, operator: str, inputs: Sequence[Any]) -> str | None:
        words = inputs[0] if operator == "gather" else inputs[1]
        if words.shape[-2] > MAX_WORDS:
            return f"it takes at most {MAX_WORDS} words"
        values = inputs[2] if operator in ("query_attention", "propagate") else words
        if words.shape[-1] > MAX_CHANNELS or values.shape[-1] > MAX_CHANNELS:
            return f"it takes at most {MAX_CHANNELS} channels"
        return _device_refusal(words.device.index)


@machine_fact
def _device_refusal(index: int) -> str | None:
    """Covers both a card that the build left out and a driver that is older than the build's toolkit."""
    library = torch.ops.refseg_fast_cuda
    failure = library.load_failure(index)
    if not failure:
        return None
    return f"its kernels, compiled for {library.architectures()}, do not load on cuda:{index}: {failure}"
