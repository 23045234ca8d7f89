"""Folds a frozen network's batch norms into its convolutions."""

import copy
import itertools
from typing import Any

import torch
from torch import Tensor, nn

from refseg_fast.ops.formulas import without_autocast


class FoldedCopy:
    """Keeps a folded copy beside a network, which stays the one that is saved, loaded and moved."""

    def __init__(self) -> None:
        self._made_from: object = None
        self._folded: nn.Module | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return FoldedCopy, ()

    def of(self, network: nn.Module) -> nn.Module:
        tensors = [*network.parameters(), *network.buffers()]
        if any(tensor.requires_grad or tensor.is_inference() for tensor in tensors) or network.training:
            return network
        state = [(tensor.data_ptr(), tensor._version) for tensor in tensors]
        if self._folded is None or state != self._made_from:
            with torch.inference_mode(False), torch.no_grad(), without_autocast(tensors[0]):
                self._folded, self._made_from = _fold(network, tensors[0]), state
        return self._folded


def _fold(network: nn.Module, like: Tensor) -> nn.Module:
    folded = copy.deepcopy(network)
    for parent in list(folded.modules()):
        for (conv_name, conv), (norm_name, norm) in itertools.pairwise(list(parent.named_children())):
            if (
                type(conv) is nn.Conv2d
                and isinstance(norm, nn.BatchNorm2d)
                and norm.num_features == conv.out_channels
            ):
                setattr(parent, conv_name, nn.utils.fuse_conv_bn_eval(conv, norm))
                # timm's norm layers carry their activation.
                setattr(parent, norm_name, getattr(norm, "act", nn.Identity()))
    folded.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    # Neighbours in the listing are nearly always neighbours in the computation. A probe finds the exceptions.
    probe = torch.linspace(0, 5000, 3 * 64 * 64).sin().view(1, 3, 64, 64).to(like)
    tolerance = 1e-2 if like.is_cuda else 1e-4  # cuDNN computes in TF32.
    for ours, plain in zip(folded(probe), network(probe), strict=True):
        if not (ours - plain).abs().max() <= tolerance * plain.abs().max():
            return network
    return folded
