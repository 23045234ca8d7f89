"""Between images `[B,C,H,W]` and rows of pixels `[B,N,C]`. For channels last, both ways are views."""

from collections.abc import Sequence

import torch
from torch import Tensor

from refseg_fast.ops.formulas import real_rows


def as_rows(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).flatten(1, 2)


def as_image(rows: Tensor, size: Sequence[int]) -> Tensor:
    return torch.unflatten(rows, 1, size).permute(0, 3, 1, 2)


def per_expression(features: Tensor, image_index: Tensor | None) -> Tensor:
    return features if image_index is None else features.index_select(0, image_index)


def without_padding(words: Tensor, word_mask: Tensor | None) -> Tensor:
    """Zeroes padded words, as NaN there would reach a linear layer's weight gradient."""
    if words.dim() != 3 or (word_mask is not None and word_mask.shape != words.shape[:2]):
        mask_shape = None if word_mask is None else list(word_mask.shape)
        raise ValueError(
            f"expected words [B,T,C] and word_mask [B,T], got {list(words.shape)} and {mask_shape}"
        )
    return real_rows(words, None if word_mask is None else word_mask.bool())
