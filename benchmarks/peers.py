"""The reference as a competent user would run it."""

import torch
import torch.nn.functional as F

from benchmarks.measure import DEVICE
from refseg_fast.reference import twin
from tests.base_standin import with_batched_text

# From this many rows on, a linear layer runs as the 1×1 convolution that it stands for.
MANY_ROWS = 256
# With AVX2 alone, `linear` is as fast forward and faster backward.
CONVOLUTIONS_PAY = DEVICE.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"


class PixelLinear(torch.nn.Linear):
    """On AMD processors with AVX-512, oneDNN's convolution is twice as fast as `linear`."""

    def forward(self, rows):
        if rows.dim() < 3 or rows.shape[:-1].numel() < MANY_ROWS:
            return super().forward(rows)
        image = rows.flatten(1, -2)[:, None].permute(0, 3, 1, 2)
        convolved = F.conv2d(image, self.weight[:, :, None, None], self.bias)
        return convolved.permute(0, 2, 3, 1).reshape(*rows.shape[:-1], -1)


def eager_peer(module):
    peer = with_batched_text(twin(module))
    for layer in peer.modules():
        if type(layer) is torch.nn.Linear and CONVOLUTIONS_PAY:
            layer.__class__ = PixelLinear
    return peer


def compiled_peer(module):
    torch.compiler.reset()
    return torch.compile(eager_peer(module), dynamic=False)
