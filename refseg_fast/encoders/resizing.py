"""Images at the side that an encoder takes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from refseg_fast._torch_private import is_exporting


def at_side(images: Tensor, side: int | None) -> Tensor:
    own = images.shape[3]
    if side is None or side == own:
        return images
    if side < own and is_exporting():
        # OpenVINO's antialiasing is not ONNX's. As a constant matrix, the filter is the same everywhere.
        identity = torch.eye(own, dtype=images.dtype)[None, None]
        matrix = F.interpolate(identity, (side, own), mode="bilinear", antialias=True)[0, 0]
        return matrix @ images @ matrix.T
    return F.interpolate(images, (side, side), mode="bilinear", antialias=side < own)
