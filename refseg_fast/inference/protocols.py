"""From a model's logits to a mask at the image's own size, by each of the evaluation protocols."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from refseg_fast.data.images import Placement
from refseg_fast.inference.edges import Edges
from refseg_fast.models.base import upsample_logits

VLT_THRESHOLD = 0.35


def _on_square(coarse: Tensor, placement: Placement) -> Tensor:
    return upsample_logits(coarse[:, None], placement.side)[:, 0]


def to_original(square: Tensor, placement: Placement) -> Tensor:
    """Removes the padding from `[S,S]`, and resizes."""
    inner = square[None, None, placement.rows, placement.columns]
    return F.interpolate(inner, placement.original, mode="bilinear")[0, 0]


def original_logits(coarse: Tensor, placement: Placement, edges: Edges | None = None) -> Tensor:
    """From one expression's `[h,w]` to `[H,W]`."""
    logits = to_original(_on_square(coarse[None], placement)[0], placement)
    return edges.follow(logits) if edges else logits


def peak_logits(coarse: Tensor, placement: Placement) -> Tensor:
    """From `[E,h,w]` to each expression's highest logit on the image, whose padding does not count."""
    inner = (_on_square(logits[None], placement)[0, placement.rows, placement.columns] for logits in coarse)
    return torch.stack([logits.max() for logits in inner])


def protocol_masks(
    protocol: str, coarse: Tensor, placement: Placement, image: Tensor, edges: Edges | None = None
) -> Iterator[Tensor]:
    """The masks of one image's expressions, from their logits `[E,h,w]` and its padded square `[3,S,S]`.

    They come one at a time, as each has the image's own size. Only the standard protocol follows `edges`.
    """
    if protocol == "standard":
        return (original_logits(logits, placement, edges) > 0 for logits in coarse)
    squares = _on_square(coarse, placement)
    if protocol == "vlt":
        return (to_original(square.sigmoid(), placement) > VLT_THRESHOLD for square in squares)
    from refseg_fast import crf

    refined = torch.from_numpy(crf.refine(image.permute(1, 2, 0).numpy(), squares.cpu().numpy()))
    return (to_original((square > 0).float(), placement) > 0 for square in refined)
