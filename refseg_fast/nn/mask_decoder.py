import contextlib
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from refseg_fast import ops
from refseg_fast.nn.conv_block import ConvBlock
from refseg_fast.nn.layout import as_rows, project
from refseg_fast.ops.choice import requested_backend


class MaskDecoder(nn.Module):
    """VLT's mask decoder: from maps `[B,in_channels,H,W]` to logits `[B,1,4H,4W]`."""

    def __init__(self, in_channels: int, channels: int = 256) -> None:
        super().__init__()
        self.first = ConvBlock(in_channels, channels)
        self.second = ConvBlock(channels, channels)
        self.third = ConvBlock(channels, channels)
        self.logit = nn.Conv2d(channels, 1, 1)

    def forward(self, maps: Tensor) -> Tensor:
        features = self.first(maps.contiguous(memory_format=torch.channels_last))
        features = _upsampled_conv(self.second.conv, features)
        features = _finish_block(self.second, features, functools.partial(_upsampled_conv, self.third.conv))
        return _finish_block(self.third, features, self._logits)

    def _logits(self, features: Tensor) -> Tensor:
        # As a matrix-vector product, since convolution libraries are slow with one output channel.
        return F.linear(features.permute(0, 2, 3, 1), self.logit.weight.flatten(1), self.logit.bias).permute(
            0, 3, 1, 2
        )


def _upsampled_conv(conv: nn.Conv2d, features: Tensor) -> Tensor:
    """×2 nearest and then a 3×3 convolution, without the upsampled image."""
    if ops.backend_for("sum_taps", features) != "torch":
        taps = project(as_rows(features), conv.weight.permute(2, 3, 0, 1).flatten(0, 2))
        return ops.sum_taps(taps.unflatten(1, features.shape[2:])).permute(0, 3, 1, 2)
    # Without that kernel: one transposed convolution with summed taps, and 4/9 of the multiplications.
    taps = F.pad(conv.weight.flip(2, 3).transpose(0, 1), (1, 1, 1, 1))
    taps = taps[:, :, 1:] + taps[:, :, :-1]
    return F.conv_transpose2d(features, taps[..., 1:] + taps[..., :-1], stride=2, padding=1)


def _finish_block(block: ConvBlock, convolved: Tensor, next_layer: Callable[[Tensor], Tensor]) -> Tensor:
    """The block's output is the model's largest tensor and cheap to make, so the backward makes it again."""

    def rest(convolved: Tensor) -> Tensor:
        return next_layer(block.activation(block.norm(convolved)))

    if (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or not convolved.requires_grad
    ):
        return rest(convolved)
    contexts = (contextlib.nullcontext(), _Recomputing(block.norm))
    return checkpoint(
        rest, convolved, use_reentrant=False, preserve_rng_state=False, context_fn=lambda: contexts
    )


class _Recomputing:
    """On the forward's backend, and without counting the batch twice in the running statistics.

    It is entered once for each backward pass.
    """

    def __init__(self, norm: nn.Module) -> None:
        self.norm, self.backend = norm, requested_backend()

    def __enter__(self) -> None:
        self.undo = contextlib.ExitStack()
        self.undo.enter_context(ops.use_backend(self.backend))
        for name, buffer in list(self.norm.named_buffers()):
            self.undo.callback(setattr, self.norm, name, buffer)
            setattr(self.norm, name, buffer.clone())

    def __exit__(self, *_: object) -> None:
        self.undo.close()
