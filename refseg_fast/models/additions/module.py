"""The additions as one module, which runs around a model's own head."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from refseg_fast.encoders import Backbone, FeaturePyramid, TextFeatures
from refseg_fast.models.additions.config import AdditionsConfig
from refseg_fast.models.additions.grouping import Grouping, Groups
from refseg_fast.models.additions.refiner import Cells, Refiner
from refseg_fast.models.additions.rows import on_grid, ownership, ranks, unit_rows
from refseg_fast.models.additions.similarity import (
    MAPS,
    SMOOTH,
    SUMMARIES,
    Embeddings,
    Similarity,
    embeddings_of,
    similarity,
)
from refseg_fast.models.base import Logits, upsample_logits
from refseg_fast.nn.conv_block import ConvBlock
from refseg_fast.nn.layers import call, call_on_pixels
from refseg_fast.nn.layout import as_rows, per_expression
from refseg_fast.ops.formulas import widened

LOOKS = 2
"""How many of the backbone's last levels the refiners compare."""
SUBCELLS = 4
"""The last refiner cuts each cell's side into this many."""


class AddedFeatures(NamedTuple):
    """The work per image. The fine grid has N cells, and twice the side of the head's."""

    looks: tuple[Tensor, ...]
    embeddings: Embeddings | None
    learned: Tensor | None = None
    groups: Groups | None = None


class Additions(nn.Module):
    places: Tensor
    distances: Tensor

    def __init__(self, config: AdditionsConfig, backbone: Backbone, grid: int, head_channels: int) -> None:
        super().__init__()
        self.grid, self.fine, width = grid, 2 * grid, config.channels
        line = torch.linspace(-1, 1, self.fine)
        self.register_buffer(
            "places", torch.stack(torch.meshgrid(line, line, indexing="ij"))[None], persistent=False
        )
        cells = self.places.flatten(2).mT[0]
        self.register_buffer("distances", (cells[:, None] - cells).norm(dim=2), persistent=False)
        if config.similarity:
            self.hint = nn.Linear(MAPS + 4, head_channels, bias=False)
            self.hint_gate = nn.Linear(head_channels, head_channels)
        cues = min(LOOKS, backbone.levels) + (MAPS if config.similarity else 0)
        self.refiners = nn.ModuleList(
            Refiner(width, head_channels, cues, SUBCELLS**2 if number == config.refine else 1)
            for number in range(1, config.refine + 1)
        )
        if config.refine:
            self.laterals = nn.ModuleList(ConvBlock(channels, 2 * width, 1) for channels in backbone.channels)
            self.wide, self.narrow = ConvBlock(2 * width, 2 * width), ConvBlock(2 * width, width)
            self.grouping = Grouping(2 * width)
        self.presence = None
        if config.presence:
            inputs = 2 + head_channels + width + (SUMMARIES + MAPS if config.similarity else 0)
            self.presence = nn.Sequential(nn.Linear(inputs, 2 * width), nn.ReLU(), nn.Linear(2 * width, 1))

    @classmethod
    def of(cls, config: AdditionsConfig, backbone: Backbone, grid: int, channels: int) -> "Additions | None":
        return cls(config, backbone, grid, channels) if config.is_used else None

    def image_stage(self, pyramid: FeaturePyramid) -> AddedFeatures:
        looks = tuple(unit_rows(level, self.fine) for level in pyramid.levels[-LOOKS:])
        embeddings = embeddings_of(pyramid, looks[-1], self.grid)
        if not self.refiners:
            return AddedFeatures(looks, embeddings)
        pairs = zip(self.laterals, pyramid.levels, strict=True)
        first, *others = (on_grid(lateral(level), self.fine) for lateral, level in pairs)
        summed = sum(others, first)
        wide = self.wide(summed)
        return AddedFeatures(
            looks, embeddings, as_rows(self.narrow(wide)), self.grouping(wide + summed, self.places)
        )

    def forward(
        self,
        run_head: Callable[[Tensor | None], Logits],
        features: AddedFeatures,
        text: TextFeatures,
        image_index: Tensor,
    ) -> Logits:
        """`run_head` adds hints `[E,N/4,C]` to its fused features, if there are any.

        In training, the head's mask and every round's but the last join the auxiliary maps.
        """
        owned, sentence, matches = ownership(image_index, features.looks[0]), text.sentence, None
        if features.embeddings and text.embedding is not None:
            matches = similarity(text.embedding, features.embeddings, image_index, owned)
        head = run_head(self._hints(matches, sentence) if matches else None)
        if features.learned is None or features.groups is None:
            return head
        learned, centres = (
            per_expression(t, image_index) for t in (features.learned, features.groups.centres)
        )
        hints = matches.maps.flatten(2) if matches else centres[:, :0]
        cells = Cells(
            learned,
            features.looks,
            features.groups.shares,
            centres,
            self.places.flatten(2),
            self.distances,
            hints,
            owned,
        )
        *earlier, mask = self._masks(widened(head.mask), cells, sentence)
        presence = None if self.presence is None else self._presence(mask, cells, matches, sentence)
        if not self.training:
            # No pixel is likelier than that there is an object at all.
            return Logits(mask if presence is None else torch.minimum(mask, presence), None, head.attention)
        maps = [
            upsample_logits(each, mask.shape[-1]) for each in (*earlier, head.auxiliary) if each is not None
        ]
        maps += [] if presence is None else [presence.expand_as(mask)]
        return Logits(mask, torch.cat(maps, 1), head.attention)

    def _hints(self, matches: Similarity, sentence: Tensor) -> Tensor:
        """The similarities, and each cell's place in the image and among the best matches."""
        maps, places = on_grid(matches.maps, self.grid), on_grid(self.places, self.grid).flatten(2)
        best = ranks((2 * maps[:, SMOOTH, None]).exp())
        cues = torch.cat([maps.flatten(2), 2 * places.expand_as(best), 2 * best], 1).mT
        return call_on_pixels(self.hint, cues) * (1 + call(self.hint_gate, sentence))[:, None]

    def _masks(self, first: Tensor, cells: Cells, sentence: Tensor) -> list[Tensor]:
        """The head's, and then each round's."""
        masks, logits = [first], on_grid(first, self.fine)
        *early, last = self.refiners
        for refiner in early:
            logits = logits + refiner(logits, cells, sentence)
            masks.append(logits)
        detail = F.pixel_shuffle(last(logits, cells, sentence), SUBCELLS)
        return [*masks, upsample_logits(logits, SUBCELLS * self.fine) + detail]

    def _presence(self, mask: Tensor, cells: Cells, matches: Similarity | None, sentence: Tensor) -> Tensor:
        """`[E,1,1,1]`, from the phrase and what lies under the mask."""
        flat = on_grid(mask.detach(), self.fine).flatten(1)
        weights = flat.softmax(1)[:, None]
        evidence = [flat.amax(1, keepdim=True) / 4, flat.sigmoid().mean(1, keepdim=True), sentence]
        evidence.append((weights @ cells.learned)[:, 0])
        if matches:
            evidence += [matches.summaries, (weights * cells.hints).sum(2)]
        return widened(call(self.presence, torch.cat(evidence, 1)))[:, :, None, None]
