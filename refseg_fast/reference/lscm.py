"""LSCM as the paper writes it, with one image per expression."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from refseg_fast import models, nn
from refseg_fast.models import lscm
from refseg_fast.models.base import upsample_logits
from refseg_fast.nn.linguistic_context import tree_levels
from refseg_fast.reference import ops


def _normalize(features: Tensor, dim: int = 1) -> Tensor:
    return F.normalize(features, dim=dim, eps=1e-6)


def _scaled(features: Tensor, length: float) -> Tensor:
    return features if length == 1 else features * length


def _conv(features: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.conv2d(features, weight[:, :, None, None], bias)


def _concatenate(parts: Sequence[Tensor]) -> Tensor:
    """Joins `[B,C,H,W]` parts, tiling those that are constant, and keeps the result channels last."""
    batch, _, height, width = parts[0].shape
    return torch.cat([p.permute(0, 2, 3, 1).expand(batch, height, width, -1) for p in parts], 3).permute(
        0, 3, 1, 2
    )


class MutanFusion(nn.MutanFusion):
    def forward(self, vision: Tensor, sentence: Tensor, *, image_index: Tensor | None = None) -> Tensor:
        vision = vision if image_index is None else vision[image_index]
        seen = _conv(vision, self.vision_heads.weight, self.vision_heads.bias).tanh()
        said = self.sentence_heads(sentence).tanh()[:, :, None, None]
        first, *others = (
            v * s for v, s in zip(seen.chunk(self.heads, 1), said.chunk(self.heads, 1), strict=True)
        )
        return _scaled(_normalize(sum(others, first).tanh()), self.length)


class ConcatFusion(lscm.ConcatFusion):
    def forward(self, vision: Tensor, sentence: Tensor) -> Tensor:
        weight = torch.cat([self.vision.weight, self.sentence.weight], 1)
        joined = _conv(_concatenate([vision, sentence[:, :, None, None]]), weight, self.vision.bias)
        return _scaled(_normalize(joined.relu()), self.length)


class LinguisticContext(nn.LinguisticContext):
    def forward(
        self,
        multimodal: Tensor,
        words: Tensor,
        parents: Tensor,
        *,
        word_mask: Tensor | None = None,
        return_attention: bool = False,
    ) -> Any:
        size = multimodal.shape[2:]
        keys = _conv(multimodal, self.pixel_keys.weight).flatten(2)
        attention = (self.word_queries(words) @ keys * keys.shape[1] ** -0.5).softmax(-1)  # Eq. 1-2
        if word_mask is not None:
            attention = attention * word_mask[:, :, None]
        nodes = attention @ multimodal.flatten(2).mT  # Eq. 3
        nodes = _normalize(nodes, -1) if self.normalize else nodes
        adjacency = None
        if self.updates:
            queries, keys = self.node_queries(nodes), self.node_keys(nodes)
            adjacency = ops.tree_adjacency(
                queries, keys, parents, word_mask=word_mask, alpha=self.alpha
            )  # Eq. 4-7
            depths = (
                tree_levels(parents, word_mask, len(self.updates))[:, None, None] if self.adaptive else None
            )
            for layer, update in enumerate(self.updates):
                updated = update(adjacency @ nodes + nodes)  # Eq. 8
                nodes = updated if depths is None else torch.where(layer < depths, updated, nodes)
        context = (attention.mT @ nodes).unflatten(1, size).permute(0, 3, 1, 2)  # Eq. 9
        context = _normalize(context) if self.normalize else context
        context = context if self.output is None else _conv(context, self.output.weight)
        return (context, attention.unflatten(2, size), adjacency) if return_attention else context


class DualPathFusion(nn.DualPathFusion):
    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        def norm(index: int, values: Tensor) -> Tensor:
            return F.group_norm(values, 1, self.gains[index], self.biases[index])

        input_peephole, forget_peephole, output_peephole = self.peepholes[:, :, None, None]
        hidden = cell = torch.zeros_like(levels[0])
        for index in self.path(len(levels)):
            j, i, f, o = self.gates(torch.cat([levels[index], hidden], 1)).chunk(4, 1)
            i = torch.sigmoid(norm(1, i + input_peephole * cell))
            f = torch.sigmoid(norm(2, f + forget_peephole * cell) + 1)
            cell = f * cell + i * torch.tanh(norm(0, j))
            o = torch.sigmoid(norm(3, o + output_peephole * cell))
            cell = norm(4, cell)
            hidden = o * torch.tanh(cell)
        return hidden


class Level(lscm.Level):
    def forward(
        self, level: Tensor, words: Tensor, sentence: Tensor, word_mask: Tensor, parents: Tensor
    ) -> Tensor:
        vision = _scaled(_normalize(self.vision_features(level)), self.length)
        positions = self.coordinates.T.unflatten(1, (self.grid, self.grid))[None]
        multimodal = self.fusion(_concatenate([vision, positions]), sentence)
        joined = _concatenate(
            [multimodal if self.outputs_multimodal else vision, sentence[:, :, None, None], positions]
        )
        weight = torch.cat(
            [self.from_features.weight, self.from_sentence.weight, self.from_coordinates.weight], 1
        )
        output = _conv(joined, weight, self.from_sentence.bias)
        if self.context is not None:
            # The module holds Z̃'s columns of the output convolution.
            output = output + _scaled(
                self.context(multimodal, words, parents, word_mask=word_mask), self.length
            )
        return output.relu()


class LSCM(models.LSCM):
    def forward(
        self, images: Tensor, tokens: Tensor, parents: Tensor, image_index: Tensor, stride: int = 1
    ) -> Tensor:
        text = self.text(tokens)
        pairs = zip(self.levels, self.backbone(images[image_index]), strict=True)
        outputs = [level(features, *text, parents) for level, features in pairs]
        return upsample_logits(self.logits(outputs), self.config.image_size // stride)


TWINS = (MutanFusion, ConcatFusion, LinguisticContext, DualPathFusion, Level, LSCM)
