"""Linguistic Structure guided Context Modeling (Hui et al., ECCV 2020), by its equations and sections.

Modules take and give `[B,C,H,W]`. A 1×1 convolution is a linear layer on the `[B,H,W,C]` view.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from refseg_fast.reference.backbone import Backbone
from refseg_fast.reference.logits import resize_logits
from refseg_fast.reference.text import LSTMEncoder


def channels_last(features: Tensor) -> Tensor:
    return features.permute(0, 2, 3, 1)


def channels_first(features: Tensor) -> Tensor:
    return features.permute(0, 3, 1, 2)


def normalize(features: Tensor, length: float = 1) -> Tensor:
    features = F.normalize(features, dim=-1, eps=1e-6)
    return features if length == 1 else features * length


def coordinates(grid: int) -> Tensor:
    """P, `[H,W,8]`."""
    cells = torch.arange(grid * grid).view(grid, grid)
    left, top = 2 * (cells % grid) / grid - 1, 2 * (cells // grid) / grid - 1
    half = torch.full_like(left, 1 / grid)  # Of a cell, as the image spans 2.
    return torch.stack([left, top, left + 2 * half, top + 2 * half, left + half, top + half, half, half], -1)


class MutanFusion(nn.Module):
    """Section 3.1: M."""

    vision_heads: nn.Linear
    sentence_heads: nn.Linear
    heads: int
    length: float

    def forward(self, vision: Tensor, sentence: Tensor, *, image_index: Tensor | None = None) -> Tensor:
        if image_index is not None:
            vision = vision[image_index]
        visual = self.vision_heads(channels_last(vision)).tanh().chunk(self.heads, -1)
        linguistic = self.sentence_heads(sentence).tanh()[:, None, None].chunk(self.heads, -1)
        total = visual[0] * linguistic[0]
        for head in range(1, self.heads):
            total = total + visual[head] * linguistic[head]
        return channels_first(normalize(total.tanh(), self.length))


class LinguisticContext(nn.Module):
    """Section 3.2: gather, propagate, distribute."""

    word_queries: nn.Linear  # W_q2
    pixel_keys: nn.Linear  # W_m
    node_queries: nn.Linear  # W_x1
    node_keys: nn.Linear  # W_x2
    updates: nn.ModuleList  # W_z, one per graph layer
    output: nn.Linear | None
    alpha: float
    normalize: bool
    adaptive: bool

    def forward(
        self,
        multimodal: Tensor,
        words: Tensor,
        parents: Tensor,
        *,
        word_mask: Tensor | None = None,
        return_attention: bool = False,
    ) -> Any:
        real = torch.ones_like(parents, dtype=torch.bool) if word_mask is None else word_mask.bool()
        pixels, size = channels_last(multimodal).flatten(1, 2), multimodal.shape[2:]

        scores = self.word_queries(words) @ self.pixel_keys(pixels).mT  # Eq. 1
        attention = (scores / pixels.shape[-1] ** 0.5).softmax(-1) * real[:, :, None]  # Eq. 2
        nodes = attention @ pixels  # Eq. 3
        if self.normalize:
            nodes = normalize(nodes)

        adjacency = None
        if len(self.updates) > 0:
            nodes, adjacency = self.propagate(nodes, parents, real)

        context = attention.mT @ nodes  # Eq. 9
        if self.normalize:
            context = normalize(context)
        if self.output is not None:
            context = self.output(context)
        context = channels_first(context.unflatten(1, size))
        return (context, attention.unflatten(2, size), adjacency) if return_attention else context

    def propagate(self, nodes: Tensor, parents: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.node_queries(nodes) @ self.node_keys(nodes).mT  # Eq. 4
        scores = torch.where(real[:, None], scores, -torch.inf)
        adjacency = (scores / nodes.shape[-1] ** 0.5).softmax(-1)  # Eq. 5
        word = torch.arange(parents.shape[1], device=parents.device)
        child_of = (parents[:, :, None] == word) & (parents != word)[:, :, None]
        adjacency = torch.where(child_of | child_of.mT, adjacency, self.alpha * adjacency)  # Eq. 6-7

        this_deep = real  # The words with at least as many ancestors as there have been layers.
        for update in self.updates:
            updated = update(adjacency @ nodes + nodes)  # Eq. 8
            if self.adaptive:  # Section 4.3: as many layers as the tree is deep.
                updated = torch.where(this_deep.any(1)[:, None, None], updated, nodes)
                this_deep = real & (child_of & this_deep[:, None]).any(2)
            nodes = updated
        return nodes, adjacency


class DualPathFusion(nn.Module):
    """Section 3.3, on a ConvLSTM with peepholes and layer norms."""

    gates: nn.Conv2d
    gains: Tensor
    biases: Tensor
    peepholes: Tensor

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        def norm(index: int, values: Tensor) -> Tensor:
            return F.group_norm(values, 1, self.gains[index], self.biases[index])

        input_peephole, forget_peephole, output_peephole = self.peepholes[:, :, None, None]
        hidden = cell = torch.zeros_like(levels[0])
        for level in [*levels[::-1], *levels[1:]]:  # Y5 Y4 Y3 Y2 Y3 Y4 Y5
            j, i, f, o = self.gates(torch.cat([level, hidden], 1)).chunk(4, 1)
            j = torch.tanh(norm(0, j))
            i = torch.sigmoid(norm(1, i + input_peephole * cell))
            f = torch.sigmoid(norm(2, f + forget_peephole * cell) + 1)
            cell = f * cell + i * j
            o = torch.sigmoid(norm(3, o + output_peephole * cell))
            cell = norm(4, cell)
            hidden = o * torch.tanh(cell)
        return hidden


class Level(nn.Module):
    """Sections 3.1 and 3.2 for one level of the backbone: Y."""

    vision: nn.Conv2d
    fusion: nn.Module
    context: LinguisticContext | None
    from_features: nn.Linear
    from_sentence: nn.Linear
    from_coordinates: nn.Linear
    length: float
    outputs_multimodal: bool

    def forward(
        self,
        level: Tensor,
        cells: Tensor,
        words: Tensor,
        sentence: Tensor,
        parents: Tensor,
        mask: Tensor,
        hints: Tensor | None = None,
    ) -> Tensor:
        vision = self.vision(level)
        if vision.shape[2:] != cells.shape[:2]:
            vision = F.interpolate(vision, cells.shape[:2], mode="bilinear")
        vision = normalize(channels_last(vision), self.length)  # V
        cells = cells.to(vision)  # P
        located = torch.cat([vision, cells.expand(vision.shape[0], -1, -1, -1)], -1)
        multimodal = self.fusion(channels_first(located), sentence)  # M
        if hints is not None:
            multimodal = multimodal + hints.mT.unflatten(2, multimodal.shape[2:])

        # The 1×1 convolution of [Z̃; V; L; P] is a sum with one layer per part. Z̃'s is the context's `output`.
        output = self.from_features(channels_last(multimodal) if self.outputs_multimodal else vision)
        output = output + self.from_sentence(sentence)[:, None, None] + self.from_coordinates(cells)
        if self.context is not None:
            context = self.context(multimodal, words, parents, word_mask=mask)
            output = output.add(channels_last(context), alpha=self.length)
        return channels_first(output.relu())


class LSCM(nn.Module):
    """Figure 2."""

    backbone: Backbone
    text: LSTMEncoder
    levels: nn.ModuleList
    level_fusion: nn.Module
    head: nn.Conv2d
    level_heads: nn.ModuleList
    additions: nn.Module | None
    coordinates: Tensor
    image_size: int
    length: float

    def forward(
        self,
        images: Tensor,
        tokens: Tensor,
        parents: Tensor,
        image_index: Tensor | None = None,
        stride: int = 1,
    ) -> Tensor:
        """Without `image_index`, images and expressions pair up."""
        word_mask = tokens != 0
        words, sentence, *phrase = self.text(tokens, word_mask)
        text = [F.normalize(x, dim=-1, eps=1e-6) * self.length for x in (words, sentence)]  # Q, L
        levels = self.backbone(images, image_index)

        def head(hints: Tensor | None) -> Tensor:
            outputs = [
                level(features, self.coordinates, *text, parents, word_mask, hints)
                for level, features in zip(self.levels, levels, strict=True)
            ]
            if len(outputs) == 1:
                return self.head(outputs[0])
            logits = self.head(self.level_fusion(outputs))
            if not self.training:
                return logits
            return torch.cat([logits, *(f(y) for f, y in zip(self.level_heads, outputs, strict=True))], 1)

        if self.additions is None:
            return resize_logits(head(None), self.image_size // stride)
        embeddings = self.backbone.embeddings(images, image_index)
        return resize_logits(
            self.additions(head, levels, embeddings, sentence, *phrase), self.image_size // stride
        )
