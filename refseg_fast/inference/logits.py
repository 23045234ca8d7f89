"""Runs a model for its masks."""

import torch
from torch import Tensor

from refseg_fast import devices
from refseg_fast.models import Expressions, SegmentationModel

DEFAULT_BATCH_SIZE = 16


@torch.no_grad()
def coarse_logits(
    model: SegmentationModel,
    images: Tensor,
    expressions: Expressions,
    *,
    batch_size: int = DEFAULT_BATCH_SIZE,
    precision: str = "float32",
    seen: dict[str, Tensor] | None = None,
) -> Tensor:
    """`[E,h,w]` on the model's grid. Each image runs once, and `batch_size` expressions at a time."""
    device = model.backbone.mean.device
    with devices.autocast(device, precision):
        features = model.image_stage(images.to(device))
        parts = zip(*(tensor.to(device).split(batch_size) for tensor in expressions), strict=True)
        return torch.cat(
            [model.expression_stage(features, Expressions(*part), seen)[:, 0].float() for part in parts]
        )
