"""How well each patch matches the phrase, as SigLIP sees it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from refseg_fast.encoders import FeaturePyramid
from refseg_fast.encoders.aligned import ALIGNED_LAYERS
from refseg_fast.models.additions.rows import matched, on_grid, unit_rows
from refseg_fast.nn.layout import per_expression
from refseg_fast.ops.formulas import widened

MAPS = 3 * ALIGNED_LAYERS
SMOOTH = ALIGNED_LAYERS
"""The map that marks the named objects best."""
SUMMARIES = 3 * ALIGNED_LAYERS + 1
# SigLIP's cosines lie within about 0.1 of 0.
COSINE_SCALE = 20
SHARPNESS = 10
"""Of the softmax over cosines that says which patches are alike."""


class Embeddings(NamedTuple):
    patches: Tensor
    """`[I,L,h,w,D]`."""
    images: Tensor
    """`[I,D]`."""
    spread: Tensor
    """`[I,G²,G²/4]`: how much each cell of the fine grid takes from each of the head's."""


class Similarity(NamedTuple):
    maps: Tensor
    """`[E,MAPS,G,G]` on the fine grid."""
    summaries: Tensor
    """`[E,SUMMARIES]`, of the whole image."""


def embeddings_of(pyramid: FeaturePyramid, last_look: Tensor, grid: int) -> Embeddings | None:
    """`last_look` is the last level's `unit_rows` on the fine grid."""
    if pyramid.patch_embeddings is None or pyramid.image_embedding is None:
        return None
    spread = (last_look @ (unit_rows(pyramid.levels[-1], grid) * SHARPNESS).mT).softmax(2)
    patches = pyramid.patch_embeddings.permute(0, 2, 3, 4, 1)
    return Embeddings(patches, pyramid.image_embedding, spread.to(last_look.dtype))


def similarity(phrases: Tensor, embeddings: Embeddings, image_index: Tensor, owned: Tensor) -> Similarity:
    """SigLIP's own maps are noisy, so they are also averaged over patches that the backbone finds alike."""
    patches, images, spread = embeddings
    phrases, fine = F.normalize(phrases, dim=1) * COSINE_SCALE, round(spread.shape[1] ** 0.5)
    raw = widened(matched(phrases, patches.flatten(1, 3), owned)).unflatten(1, patches.shape[1:4])
    layers = on_grid(raw, fine // 2).flatten(2).unbind(1)
    smooth = widened(torch.stack([matched(layer, spread, owned) for layer in layers], 1))
    smooth, raw = smooth.unflatten(2, (fine, fine)), on_grid(raw, fine)
    whole = (per_expression(images, image_index) * phrases).sum(1, keepdim=True)
    summaries = torch.cat([whole, raw.amax((2, 3)), smooth.amax((2, 3)), smooth.mean((2, 3))], 1)
    return Similarity(torch.cat([_standardised(raw), _standardised(smooth), smooth], 1), summaries)


def _standardised(maps: Tensor) -> Tensor:
    return F.layer_norm(maps, maps.shape[2:], eps=1e-3)
