"""What the kernels need to know about a GPU."""

import functools
import os
from typing import Any, NamedTuple

import torch

# Triton's own reading of this variable, which cannot be asked without importing it.
INTERPRETED = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


class Card(NamedTuple):
    capability: int
    """90 for sm_90."""
    processors: int
    shared_memory: int
    """The most bytes that one program may ask for."""

    @property
    def has_tensor_cores(self) -> bool:
        """Triton leaves sm_75's unused."""
        return self.capability >= 80

    @property
    def shared_memory_needed(self) -> int:
        """No kernel asks for more than this under the plans for this card."""
        return 1024 * (163 if self.capability == 90 else 99 if self.has_tensor_cores else 64)

    def refusal(self, dtype: torch.dtype) -> str | None:
        if self.capability < 75:
            return f"it needs sm_75 or later, and this card is sm_{self.capability}"
        if dtype == torch.bfloat16 and not self.has_tensor_cores:
            return f"bfloat16 needs sm_80 or later, and this card is sm_{self.capability}"
        if self.shared_memory < self.shared_memory_needed:
            return (
                f"it needs {self.shared_memory_needed} bytes of shared memory, "
                f"and this card has {self.shared_memory}"
            )
        return None


@functools.cache
def card_of(index: int | None) -> Card:
    if INTERPRETED:
        # With few processors, small inputs reach both several programs a sample and several tiles a program.
        return Card(capability=90, processors=6, shared_memory=227 * 1024)
    found: Any = torch.cuda.get_device_properties(index)
    return Card(
        10 * found.major + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin
    )
