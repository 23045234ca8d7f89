from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from refseg_fast import ops
from refseg_fast.nn.layers import call, is_plain, is_plain_conv, suits_convolve
from refseg_fast.nn.layout import as_image, as_rows

LEAK = 0.1


class ConvBlock(nn.Sequential):
    """VLT's block: convolution, batch norm, leaky ReLU."""

    conv: nn.Conv2d
    norm: nn.BatchNorm2d

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
        self.norm = nn.BatchNorm2d(out_channels)
        self.activation = nn.LeakyReLU(LEAK, inplace=True)

    def forward(self, image: Tensor) -> Tensor:
        is_frozen = not (torch.is_grad_enabled() or self.norm.training)
        if is_frozen and self._is_plain() and fuses(self.conv, image):
            return frozen_block(self.conv, self.norm, image, self.activation.negative_slope)
        return self.finish(call(self.conv, image))

    def finish(self, convolved: Tensor, readout: Any = None) -> Tensor:
        """The norm and the activation; then `readout`, a 1×1 convolution to one channel, if there is one."""
        norm, slope = self.norm, self._fusable_slope(convolved)
        reads_out = is_plain_conv(readout, 1) and readout.out_channels == 1 and readout.bias is not None
        if slope is not None and norm.training:
            if reads_out:
                return _trained_norm(norm, convolved, slope, readout.weight.flatten()).add_(readout.bias)
            features = _trained_norm(norm, convolved, slope)
        elif slope is not None:
            features = frozen_norm(norm, convolved, slope)
        else:
            features = self.activation(norm(convolved))
        if reads_out:
            # As a matrix-vector product, since convolution libraries are slow with one output channel.
            return as_image(
                F.linear(as_rows(features), readout.weight.flatten(1), readout.bias), features.shape[2:]
            )
        return features if readout is None else readout(features)

    def _is_plain(self) -> bool:
        norm = self.norm
        is_plain_norm = is_plain(norm, nn.BatchNorm2d) and norm.affine and norm.track_running_stats
        return is_plain_norm and is_plain(self.activation, nn.LeakyReLU)

    def _fusable_slope(self, convolved: Tensor) -> float | None:
        """None unless a kernel can stand in for the two layers."""
        norm = self.norm
        if not (self._is_plain() and has_norm_kernel(norm, convolved)):
            return None
        if norm.training:
            fits = norm.momentum is not None and convolved.numel() > convolved.shape[1]
        else:
            fits = not (torch.is_grad_enabled() and (convolved.requires_grad or norm.weight.requires_grad))
        return self.activation.negative_slope if fits else None


def has_norm_kernel(norm: nn.Module, image: Tensor) -> bool:
    """Without one, torch's own layers are faster than the formula."""
    # An image in planes is copied to channels last. On a GPU, that is the layout that cuDNN prefers.
    fits = image.dim() == 4 and (image.is_cuda or image.is_contiguous(memory_format=torch.channels_last))
    return (
        fits and ops.backend_for("batch_norm" if norm.training else "frozen_norm", as_rows(image)) != "torch"
    )


def frozen_norm(
    norm: Any, image: Tensor, slope: float, shortcut: Tensor | None = None, shortcut_last: bool = False
) -> Tensor:
    vectors = (norm.running_mean, norm.running_var, norm.weight, norm.bias)
    added = None if shortcut is None else as_rows(shortcut)
    rows = ops.frozen_norm(
        as_rows(image), *vectors, added, eps=norm.eps, slope=slope, shortcut_last=shortcut_last
    )
    return as_image(rows, image.shape[2:])


def fuses(conv: Any, image: Tensor) -> bool:
    """Whether `frozen_block` can run this convolution."""
    return suits_convolve(conv, image) and conv.bias is None


def frozen_block(
    conv: Any,
    norm: Any,
    image: Tensor,
    slope: float,
    shortcut: Tensor | None = None,
    shortcut_last: bool = False,
) -> Tensor:
    """`frozen_norm` of `conv(image)`."""
    return ops.frozen_convolve(
        image.permute(0, 2, 3, 1),
        conv.weight.permute(0, 2, 3, 1),
        *(norm.running_mean, norm.running_var, norm.weight, norm.bias),
        None if shortcut is None else shortcut.permute(0, 2, 3, 1),
        stride=conv.stride[0],
        dilation=conv.dilation[0],
        eps=norm.eps,
        slope=slope,
        shortcut_last=shortcut_last,
    ).permute(0, 3, 1, 2)


def _trained_norm(norm: Any, image: Tensor, slope: float, readout: Tensor | None = None) -> Tensor:
    rows, statistics = ops.batch_norm(
        as_rows(image), norm.weight, norm.bias, readout, eps=norm.eps, slope=slope
    )
    count, kept = rows.shape[0] * rows.shape[1], 1 - norm.momentum
    norm.running_mean.lerp_(statistics[0].to(norm.running_mean.dtype), norm.momentum)
    # The running variance is the unbiased one.
    norm.running_var.mul_(kept).add_(statistics[1] * (norm.momentum * count / (count - 1)))
    norm.num_batches_tracked.add_(1)
    return as_image(rows, image.shape[2:])
