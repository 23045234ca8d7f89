"""Runs a model for its masks."""

from typing import Any

import torch
from torch import Tensor

from refseg_fast import devices
from refseg_fast.encoders import FeaturePyramid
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
    if len(expressions.tokens) > batch_size:
        features = image_features(model, images, precision)
        return logits_from(model, features, expressions, batch_size=batch_size, precision=precision)
    images, *tensors = (tensor.to(model.device, non_blocking=True) for tensor in (images, *expressions))
    with devices.autocast(model.device, precision):
        return model.coarse_logits(images, Expressions(*tensors)).mask[:, 0].float()


@torch.no_grad()
def image_features(
    model: SegmentationModel, images: Tensor | FeaturePyramid, precision: str = "float32"
) -> Any:
    """All the work that does not see the text."""
    device = model.device
    with devices.autocast(device, precision):
        if isinstance(images, FeaturePyramid):
            return model.image_stage(model.backbone.pyramid([part.to(device) for part in images.tensors()]))
        return model.image_stage(model.backbone(images.to(device, non_blocking=True)))


@torch.no_grad()
def logits_from(
    model: SegmentationModel,
    features: Any,
    expressions: Expressions,
    *,
    batch_size: int = DEFAULT_BATCH_SIZE,
    precision: str = "float32",
) -> Tensor:
    """The rest of `coarse_logits`, after `image_features`."""
    pieces = (tensor.to(model.device, non_blocking=True).split(batch_size) for tensor in expressions)
    with devices.autocast(model.device, precision):
        parts = map(Expressions._make, zip(*pieces, strict=True))
        masks = [model.expression_stage(features, model.text(part.tokens), part).mask for part in parts]
    return torch.cat(masks)[:, 0].float()


@torch.no_grad()
def explained_logits(model: SegmentationModel, images: Tensor, expressions: Expressions) -> Logits:
    """With the model's attention maps, if it has any."""
    expressions = Expressions(*(tensor.to(model.device) for tensor in expressions))
    return model.coarse_logits(images.to(model.device), expressions, explain=True)
