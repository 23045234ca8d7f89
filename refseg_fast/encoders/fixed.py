"""Whether a network's results may be kept and used again."""

from torch import nn
from torch.nn.utils import parametrize

from refseg_fast._torch_private import has_hooks
from refseg_fast.nn.casts import is_plain_tensor


def is_fixed(network: nn.Module) -> bool:
    """Frozen, in eval mode, and with no adapter, hook or pruning."""
    weights = (*network.parameters(), *network.buffers())
    return all(is_plain_tensor(weight) and not weight.requires_grad for weight in weights) and not any(
        layer.training
        or has_hooks(layer)
        or "forward" in vars(layer)
        or parametrize.is_parametrized(layer)
        or hasattr(layer, "base_layer")  # peft's adapters.
        for layer in network.modules()
    )
