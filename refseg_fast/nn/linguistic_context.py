from typing import Any

import torch
from torch import Tensor, nn

from refseg_fast import ops
from refseg_fast._torch_private import is_exporting
from refseg_fast.nn.casts import cast_together, cast_weight
from refseg_fast.nn.layers import call, call_on_pixels, is_plain, is_plain_product
from refseg_fast.nn.layout import as_image, as_rows, without_padding
from refseg_fast.ops.formulas import SMALLEST_NORM, widened, without_autocast


class LinguisticContext(nn.Module):
    """LSCM Eq. 1-9: gathers the pixels into word nodes, mixes those along the tree, and distributes them.

    Args:
        channels: the width of the multimodal features, in which image and sentence are already mixed.
        word_channels: the width of the words.
        alpha: the weight of a pair of words that the tree does not join.
        layers: graph convolutions, each with its own weights and all with one adjacency.
        normalize: L2-normalises the gathered nodes and each distributed pixel.
        out_channels: adds a 1×1 projection of the result, at almost no cost: it is applied to the nodes.
        adaptive: each sentence takes as many of the layers as its tree has levels.

    Examples:
        >>> from refseg_fast.nn import LinguisticContext
        >>> context = LinguisticContext(channels=64, word_channels=32)
        >>> features, words = torch.randn(1, 64, 20, 20), torch.randn(1, 3, 32)
        >>> context(features, words, torch.tensor([[2, 2, 2]])).shape
        torch.Size([1, 64, 20, 20])
    """

    def __init__(
        self,
        channels: int,
        word_channels: int,
        alpha: float = 0.1,
        layers: int = 1,
        normalize: bool = False,
        out_channels: int | None = None,
        adaptive: bool = False,
    ) -> None:
        super().__init__()
        self.channels, self.alpha, self.normalize, self.adaptive = channels, alpha, normalize, adaptive
        # Keys have no bias, which the softmax would cancel.
        self.word_queries = nn.Linear(word_channels, channels)
        self.pixel_keys = nn.Linear(channels, channels, bias=False)
        if layers:
            self.node_queries = nn.Linear(channels, channels)
            self.node_keys = nn.Linear(channels, channels, bias=False)
        self.updates = nn.ModuleList(nn.Linear(channels, channels, bias=False) for _ in range(layers))
        self.output = None if out_channels is None else nn.Linear(channels, out_channels, bias=False)

    def forward(
        self,
        multimodal: Tensor,
        words: Tensor,
        parents: Tensor,
        *,
        word_mask: Tensor | None = None,
        return_attention: bool = False,
    ) -> Any:
        """Gives each pixel the context of the words that attend to it.

        Args:
            multimodal: `[B,C,H,W]`.
            words: `[B,T,word_channels]`.
            parents: integer `[B,T]`, each word's parent as a position along T. A root's is itself or -1.
            word_mask: `[B,T]`, True for a real word.
            return_attention: also returns each word's attention `[B,T,H,W]` and the adjacency `[B,T,T]`,
                which is None without layers.

        Returns:
            The context, `[B,C,H,W]`, or `[B,out_channels,H,W]`.
        """
        if multimodal.dim() != 4 or multimodal.shape[1] != self.channels:
            expected = f"[B,{self.channels},H,W]"
            raise ValueError(f"LinguisticContext expects features {expected}, got {list(multimodal.shape)}")
        with cast_together(self, multimodal):
            nodes, attention = self._gather(as_rows(multimodal), words, word_mask)
            nodes = ops.unit_length(nodes) if self.normalize else nodes
            nodes, adjacency = self._propagate(nodes, parents, word_mask)
            context = as_image(self._distribute(attention, nodes, word_mask), multimodal.shape[2:])
        return (
            (context, attention.unflatten(2, multimodal.shape[2:]), adjacency)
            if return_attention
            else context
        )

    def _gather(self, pixels: Tensor, words: Tensor, word_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        queries = _linear(self.word_queries, without_padding(words, word_mask), word_mask)
        if not is_plain_product(self.pixel_keys):
            attention = ops.gather(queries, self.pixel_keys(pixels), word_mask=word_mask)[1]
            return attention.to(pixels.dtype) @ pixels, attention
        # The pixels' projection moves to the few words, so the pixels are keys and values both.
        weight = cast_weight(self.pixel_keys.weight)
        if pixels.is_cpu:
            queries = ops.word_linear(queries, weight, word_mask=word_mask, transposed=True)
        else:
            queries = queries @ weight
        return ops.gather(queries, pixels, word_mask=word_mask)

    def _propagate(
        self, nodes: Tensor, parents: Tensor, word_mask: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        if not self.updates:
            return nodes, None
        queries, keys = (_linear(layer, nodes, word_mask) for layer in (self.node_queries, self.node_keys))
        mixed, adjacency = ops.propagate(queries, keys, nodes, parents, word_mask=word_mask, alpha=self.alpha)
        nodes = _linear(self.updates[0], mixed, word_mask)
        depths = tree_levels(parents, word_mask, len(self.updates))[:, None, None] if self.adaptive else None
        for layer in range(1, len(self.updates)):
            updated = _linear(self.updates[layer], torch.baddbmm(nodes, adjacency, nodes), word_mask)
            nodes = updated if depths is None else torch.where(depths > layer, updated, nodes)
        return nodes, adjacency

    def _distribute(self, attention: Tensor, nodes: Tensor, word_mask: Tensor | None) -> Tensor:
        if self.output is None:
            return ops.distribute(attention, nodes, word_mask=word_mask, normalize=self.normalize)
        # On a GPU, projecting the pixels takes far fewer launches than the small steps that avoid it.
        if not is_plain_product(self.output) or (self.normalize and not nodes.is_cpu):
            pixels = ops.distribute(attention, nodes, word_mask=word_mask, normalize=self.normalize)
            return call_on_pixels(self.output, pixels)
        if not self.normalize:
            return ops.distribute(attention, _linear(self.output, nodes, word_mask), word_mask=word_mask)
        # The norm magnifies rounding wherever nodes cancel, so none of this is done in half precision.
        with without_autocast(nodes):
            projected = ops.word_linear(widened(nodes), widened(self.output.weight), word_mask=word_mask)
            scaled = attention * _inverse_pixel_norms(attention, nodes).to(attention.dtype)
            return ops.distribute(scaled, projected, word_mask=word_mask).to(nodes.dtype)


def _linear(layer: Any, words: Tensor, word_mask: Tensor | None) -> Tensor:
    """The operators ignore what this leaves in padded slots."""
    if not (words.is_cpu and is_plain(layer, nn.Linear)):
        return call(layer, words)
    product = ops.word_linear(words, layer.weight, word_mask=word_mask)
    return product if layer.bias is None else product + layer.bias.to(product.dtype)


def _inverse_pixel_norms(attention: Tensor, nodes: Tensor) -> Tensor:
    """1/‖attentionᵀ·nodes‖ as `[B,1,N]`, from the nodes' T×T products and without forming the pixels."""
    if is_exporting():  # Engines compute float64 in float32, or less.
        return 1 / (attention.mT @ widened(nodes)).norm(dim=2).clamp_min(SMALLEST_NORM)[:, None]
    # Squares lose twice the digits that cancellation takes. These tensors are small enough for float64.
    attention, nodes = attention.double(), nodes.double()
    squares = (nodes @ nodes.mT @ attention * attention).sum(1, keepdim=True)
    return squares.clamp_min(SMALLEST_NORM**2).rsqrt()


def tree_levels(parents: Tensor, word_mask: Tensor | None, limit: int) -> Tensor:
    """How many levels each sentence's tree has, from 1 to `limit`."""
    positions = torch.arange(parents.shape[1], device=parents.device)
    real = torch.ones_like(parents, dtype=torch.bool) if word_mask is None else word_mask.bool()
    is_child = (parents[:, :, None] == positions) & (positions[:, None] != positions) & real[:, :, None]
    levels, deep = parents.new_ones(parents.shape[0]), real
    for _ in range(1, limit):
        deep = (is_child & deep[:, None, :]).any(2)
        levels = levels + deep.any(1)
    return levels
