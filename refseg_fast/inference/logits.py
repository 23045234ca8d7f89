"""Runs a model for its masks."""

import torch
from torch import Tensor

from refseg_fast import devices
from refseg_fast.models import Expressions, Logits, SegmentationModel

DEFAULT_BATCH_SIZE = 16


@torch.no_grad()
def coarse_logits(
    model: SegmentationModel,
    images: Tensor,
    expressions: Expressions,
    *,
    batch_size: int = DEFAULT_BATCH_SIZE,
    precision: str = "float32",
) -> Tensor:
    """`[E,h,w]` on the model's grid. Each image runs once, and `batch_size` expressions at a time."""
    device, masks = model.device, []
    images, *tensors = (tensor.to(device, non_blocking=True) for tensor in (images, *expressions))
    with devices.autocast(device, precision):
        if len(expressions.tokens) <= batch_size:
            return model.coarse_logits(images, Expressions(*tensors)).mask[:, 0].float()
        features = model.image_stage(model.backbone(images))
        for part in map(Expressions._make, zip(*(t.split(batch_size) for t in tensors), strict=True)):
            masks.append(model.expression_stage(features, model.text(part.tokens), part).mask[:, 0].float())
    return torch.cat(masks)


@torch.no_grad()
def explained_logits(model: SegmentationModel, images: Tensor, expressions: Expressions) -> Logits:
    """With the model's attention maps, if it has any."""
    expressions = Expressions(*(tensor.to(model.device) for tensor in expressions))
    return model.coarse_logits(images.to(model.device), expressions, explain=True)
