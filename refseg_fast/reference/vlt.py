"""The Vision-Language Transformer (Ding et al., ICCV 2021). Equations and sections are the paper's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from refseg_fast.reference.backbone import Backbone, ConvBlock
from refseg_fast.reference.logits import resize_logits, to_grid
from refseg_fast.reference.text import GRUEncoder


class QueryGeneration(nn.Module):
    """Section 3.1."""

    maps: nn.Sequential
    vision_projection: nn.Linear  # W_v
    key_projection: nn.Linear  # W_a
    value_projection: nn.Linear  # W_t

    def forward(
        self,
        vision: Tensor,
        words: Tensor,
        *,
        word_mask: Tensor | None = None,
        image_index: Tensor | None = None,
        return_attention: bool = False,
    ) -> Any:
        if image_index is not None:
            vision = vision[image_index]
        maps = self.maps(vision).flatten(2)  # Eq. 1
        scores = self.vision_projection(maps).relu() @ self.key_projection(words).relu().mT  # Eq. 2
        if word_mask is not None:
            scores = torch.where(word_mask.bool()[:, None], scores, -torch.inf)
        attention = scores.softmax(-1)
        queries = attention @ self.value_projection(words).relu()  # Eq. 3
        return (queries, attention) if return_attention else queries


class QueryBalance(nn.Module):
    """Section 3.2."""

    confidence: nn.Sequential  # Linear, ReLU, linear, sigmoid

    def forward(self, queries: Tensor, responses: Tensor, *, return_confidence: bool = False) -> Any:
        confidence = self.confidence(torch.cat([queries, responses], -1))  # C_q
        balanced = confidence * responses
        return (balanced, confidence.squeeze(-1)) if return_confidence else balanced


class MaskDecoder(nn.Module):
    """Section 3.3."""

    first: ConvBlock
    second: ConvBlock
    third: ConvBlock
    logit: nn.Conv2d

    def forward(self, maps: Tensor) -> Tensor:
        features = self.first(maps.contiguous(memory_format=torch.channels_last))
        features = self.second(F.interpolate(features, scale_factor=2))
        features = self.third(F.interpolate(features, scale_factor=2))
        return self.logit(features)


class Attention(nn.Module):
    """Multi-head attention (Vaswani et al. 2017)."""

    queries: nn.Linear
    keys: nn.Linear
    values: nn.Linear
    output: nn.Linear
    heads: int

    def forward(self, targets: Tensor, sources: Tensor, source_mask: Tensor | None = None) -> Tensor:
        def by_head(rows: Tensor) -> Tensor:
            return rows.unflatten(2, (self.heads, -1)).transpose(1, 2)

        attended = F.scaled_dot_product_attention(
            by_head(self.queries(targets)),
            by_head(self.keys(sources)),
            by_head(self.values(sources)),
            attn_mask=None if source_mask is None else source_mask[:, None, None],
        )
        return self.output(attended.transpose(1, 2).flatten(2))


class TransformerLayer(nn.Module):
    """A post-norm layer of the encoder or, given a memory, of the decoder."""

    attention: Attention
    memory_attention: Attention
    feed_forward: nn.Sequential
    norms: nn.ModuleList
    dropout: nn.Dropout

    def forward(self, rows: Tensor, memory: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        rows = self.norms[0](rows + self.dropout(self.attention(rows, rows, mask)))
        if memory is not None:
            rows = self.norms[1](rows + self.dropout(self.memory_attention(rows, memory)))
        return self.norms[-1](rows + self.dropout(self.feed_forward(rows)))


def sine_positions(grid: int, channels: int) -> Tensor:
    """`[grid²,channels]`, in quarters: sines of the row, its cosines, sines of the column, its cosines."""
    quarter, cells = channels // 4, torch.arange(grid * grid)[:, None]
    frequencies = 10_000 ** (-torch.arange(quarter) / quarter)
    row, column = cells // grid * frequencies, cells % grid * frequencies
    return torch.cat([row.sin(), row.cos(), column.sin(), column.cos()], 1)


class VLT(nn.Module):
    """Figure 2 and section 3.3, with the ablations of Tables 1-3."""

    backbone: Backbone
    laterals: nn.ModuleList
    text: GRUEncoder
    query_generation: QueryGeneration
    learned_queries: Tensor
    encoder: nn.ModuleList
    decoder: nn.ModuleList
    query_balance: QueryBalance
    response_maps: nn.Linear
    convolutions: nn.Sequential
    mask_decoder: MaskDecoder
    additions: nn.Module | None
    positions: Tensor
    image_size: int
    grid: int
    max_words: int
    attention: bool
    queries: str
    balance: bool
    maps: str

    def forward(
        self,
        images: Tensor,
        tokens: Tensor,
        parents: Tensor | None = None,
        image_index: Tensor | None = None,
        stride: int = 1,
    ) -> Tensor:
        """Without `image_index`, images and expressions pair up."""
        word_mask = tokens != 0
        words, state, *phrase = self.text(tokens, word_mask)  # F_t
        levels = self.backbone(images, image_index)
        shallowest, *deeper = (
            to_grid(f(level), self.grid) for f, level in zip(self.laterals, levels, strict=True)
        )
        vision = sum(deeper, shallowest)  # F_vr

        def head(hints: Tensor | None) -> Tensor:
            pixels = (vision.flatten(2).mT + self.positions.to(vision)) * state[:, None]  # F_v
            if hints is not None:
                pixels = pixels + hints
            if self.attention:
                maps = self.attend(vision, pixels, words, word_mask).unflatten(2, (self.grid, self.grid))
            else:  # Table 1
                maps = self.convolutions(pixels.unflatten(1, (self.grid, self.grid)).permute(0, 3, 1, 2))
            return self.mask_decoder(maps)

        if self.additions is None:
            return resize_logits(head(None), self.image_size // stride)
        embeddings = self.backbone.embeddings(images, image_index)
        return resize_logits(
            self.additions(head, levels, embeddings, state, *phrase), self.image_size // stride
        )

    def attend(self, vision: Tensor, pixels: Tensor, words: Tensor, word_mask: Tensor) -> Tensor:
        """One flat map per query, `[E,N_q,H·W]`."""
        query_mask = None
        if self.queries == "generated":
            queries = self.query_generation(vision, words, word_mask=word_mask)  # F_q
        elif self.queries == "learned":  # Table 2
            queries = self.learned_queries.expand(words.shape[0], -1, -1)
        else:
            queries, query_mask = words, word_mask

        memory, responses = pixels, queries
        for layer in self.encoder:
            memory = layer(memory)  # F_m
        for layer in self.decoder:
            responses = layer(responses, memory, query_mask)  # F_r
        if self.balance:
            responses = self.query_balance(queries, responses)

        # The paper does not say how a response becomes a map.
        if self.maps == "linear":
            maps = self.response_maps(responses).relu()
        else:
            maps = responses @ memory.mT / memory.shape[-1] ** 0.5
        if query_mask is not None:
            maps = F.pad(maps * query_mask[:, :, None], (0, 0, 0, self.max_words - maps.shape[1]))
        return maps
