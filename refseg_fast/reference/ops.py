"""The operators as a user would write them, in the inputs' own precision.

Unlike `refseg_fast.ops`, these need finite values in padded slots and a real word in every sentence, and
they leave the results of padded words unspecified.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def _scores(queries: Tensor, keys: Tensor, scale: float | None) -> Tensor:
    return queries @ keys.mT * (queries.shape[-1] ** -0.5 if scale is None else scale)


def _word_weights(queries: Tensor, keys: Tensor, word_mask: Tensor | None, scale: float | None) -> Tensor:
    scores = _scores(queries, keys, scale)
    if word_mask is not None:
        padded = ~word_mask.view(word_mask.shape[0], *[1] * (scores.dim() - 2), -1)
        scores = scores.masked_fill(padded, -torch.inf)
    return scores.softmax(-1)


def query_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    word_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    weights = _word_weights(queries, keys, word_mask, scale)
    return weights @ values, weights


def gather(
    words: Tensor, pixels: Tensor, *, word_mask: Tensor | None = None, scale: float | None = None
) -> tuple[Tensor, Tensor]:
    attention = _scores(words, pixels, scale).softmax(-1)
    if word_mask is not None:
        attention = attention * word_mask[:, :, None]
    return attention @ pixels, attention


def tree_adjacency(
    queries: Tensor,
    keys: Tensor,
    parents: Tensor,
    *,
    word_mask: Tensor | None = None,
    alpha: float = 0.1,
    scale: float | None = None,
) -> Tensor:
    positions = torch.arange(parents.shape[1], device=parents.device)
    edges = (parents[:, :, None] == positions) & (parents != positions)[:, :, None]
    weights = _word_weights(queries, keys, word_mask, scale)
    return weights * torch.full_like(weights, alpha).masked_fill_(edges | edges.mT, 1)


def propagate(
    queries: Tensor,
    keys: Tensor,
    nodes: Tensor,
    parents: Tensor,
    *,
    word_mask: Tensor | None = None,
    alpha: float = 0.1,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    adjacency = tree_adjacency(queries, keys, parents, word_mask=word_mask, alpha=alpha, scale=scale)
    return torch.baddbmm(nodes, adjacency, nodes), adjacency


def distribute(
    attention: Tensor, nodes: Tensor, *, word_mask: Tensor | None = None, normalize: bool = False
) -> Tensor:
    if word_mask is not None:
        nodes = nodes * word_mask[:, :, None]
    pixels = attention.to(nodes.dtype).mT @ nodes
    return F.normalize(pixels, dim=-1, eps=1e-6) if normalize else pixels
