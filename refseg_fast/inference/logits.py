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
    with devices.autocast(device, precision):
        features = model.image_stage(model.backbone(images.to(device)))
        for tensors in zip(*(tensor.to(device).split(batch_size) for tensor in expressions), strict=True):
            part = Expressions(*tensors)
            masks.append(model.expression_stage(features, model.text(part.tokens), part).mask[:, 0].float())
    return torch.cat(masks)


@torch.no_grad()
def explained_logits(model: SegmentationModel, images: Tensor, expressions: Expressions) -> Logits:
    """With the model's attention maps, if it has any."""
    expressions = Expressions(*(tensor.to(model.device) for tensor in expressions))
    features = model.image_stage(model.backbone(images.to(model.device)))
    return model.expression_stage(features, model.text(expressions.tokens), expressions, explain=True)
