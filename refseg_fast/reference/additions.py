"""What the base preset adds to either paper's model, with every expression on its own copy of the image."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from refseg_fast.reference.backbone import ConvBlock
from refseg_fast.reference.logits import resize_logits, to_grid


def rows(maps: Tensor) -> Tensor:
    return maps.flatten(2).mT


def cell_places(grid: int, like: Tensor) -> Tensor:
    """`[1,2,grid,grid]`: the row and the column, from -1 to 1."""
    line = torch.linspace(-1, 1, grid, device=like.device).to(torch.promote_types(like.dtype, torch.float32))
    return torch.stack([line[:, None].expand(-1, grid), line.expand(grid, -1)])[None]


def cell_distances(grid: int) -> Tensor:
    """`[grid²,grid²]`."""
    down, across = cell_places(grid, torch.empty(0))[0].flatten(1)
    return torch.hypot(down[:, None] - down, across[:, None] - across)


def ranks(weights: Tensor) -> Tensor:
    """For each cell of `[E,1,G,G]`, the share of the weight before it less that after it, down and across."""
    shares = weights[:, 0] / weights.sum((1, 2, 3)).clamp_min(1e-3)[:, None, None]
    order = torch.arange(shares.shape[1], device=shares.device)
    before = (order[:, None] > order).to(shares) * 2 + (order[:, None] == order)
    down, across = ((before * shares.sum(other)[:, None]).sum(2) - 1 for other in (2, 1))
    return rows(torch.stack([down[:, :, None].expand_as(shares), across[:, None].expand_as(shares)], 1))


class Grouping(nn.Module):
    points: nn.Conv2d

    def forward(self, features: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        """A softmax over squared distances `[E,N,N/4]`, and the groups' centres `[E,N,2]`."""
        learned, grid = self.points(features).to(places) / 4, features.shape[2] // 2
        points = learned + F.pad(3 * places, (0, 0, 0, 0, 0, learned.shape[1] - 2))
        with torch.autocast("cpu" if features.is_meta else features.device.type, enabled=False):
            ours, theirs = rows(points), rows(to_grid(points, grid))
            squares = (
                ours.square().sum(2)[:, :, None] + theirs.square().sum(2)[:, None] - 2 * ours @ theirs.mT
            )
            shares = (-squares).softmax(2)
            return shares, shares @ rows(to_grid(places, grid))


class Refiner(nn.Module):
    query: nn.Linear
    landmark: nn.Linear
    from_cells: nn.Linear
    from_cues: nn.Linear
    blocks: nn.Sequential
    output: nn.Conv2d

    def forward(self, logits: Tensor, image: dict[str, Any], sentence: Tensor) -> Tensor:
        learned, places, shares, centres = (
            image[name] for name in ("learned", "places", "shares", "centres")
        )
        weights = rows(logits.detach()).softmax(1)

        def pool(values: Tensor) -> Tensor:
            return (weights * values).sum(1, keepdim=True)

        cues = [rows(logits) / 4, rows(logits).sigmoid()]
        cues += [4 * look @ F.normalize(weights.mT @ look, dim=2).mT - 2 for look in image["looks"]]
        coarse, seed = rows(to_grid(logits, logits.shape[2] // 2)), pool(shares).mT
        cues.append(shares @ torch.cat([coarse / 4, 2 * coarse.sigmoid(), 2 * seed / seed.amax(1, True)], 2))
        apart, offsets = 2 * (centres - pool(centres)), places - pool(places)
        reach = (offsets.abs() / (pool(offsets**2) + 0.01).sqrt()).clamp(max=6) / 3
        cues += [apart, apart.abs(), places.expand_as(offsets), offsets, offsets.abs(), reach]
        cues += [ranks(logits.detach().sigmoid()), *image["hints"]]
        landmark = (learned @ self.landmark(sentence)[:, :, None] / learned.shape[2] ** 0.5).softmax(1)
        away = (landmark.mT @ image["distances"].to(landmark)).mT.to(logits)
        candidates = rows(logits.detach()).sigmoid()
        cues.append(4 * (away - (away * candidates).sum(1, True) / candidates.sum(1, True).clamp(min=1e-3)))

        found = weights.mT @ learned
        gate, cue_gate, shift = self.query(torch.cat([found, sentence[:, None]], 2)).chunk(3, 2)
        compared = self.from_cells(torch.cat([learned * (1 + gate), (learned - found).abs()], 2))
        total = compared + self.from_cues(torch.cat(cues, 2)) * (1 + cue_gate) + shift
        features = total.relu().mT.unflatten(2, logits.shape[2:])
        return self.output(features + self.blocks(features)).to(logits)


class Additions(nn.Module):
    hint: nn.Linear
    hint_gate: nn.Linear
    laterals: nn.ModuleList
    wide: ConvBlock
    narrow: ConvBlock
    grouping: Grouping
    refiners: nn.ModuleList
    presence: nn.Sequential | None
    distances: Tensor
    grid: int

    def forward(
        self,
        head: Callable[[Tensor | None], Tensor],
        levels: list[Tensor],
        embeddings: list[Tensor],
        sentence: Tensor,
        phrase: Tensor | None = None,
    ) -> Tensor:
        """`head` gives the mask's logits, and in training its auxiliary maps after them."""
        fine, places = 2 * self.grid, cell_places(2 * self.grid, levels[0])
        looks = [F.normalize(rows(to_grid(level, fine)), dim=2, eps=1e-3) for level in levels[-2:]]
        hints, maps, summaries = None, [], []
        if embeddings and phrase is not None:
            found, summary = self.similarities(phrase, embeddings[0], embeddings[1], looks[-1], levels[-1])
            maps, summaries, small = [rows(found)], [summary], to_grid(found, self.grid)
            best = ranks((2 * small[:, 2:3]).exp())
            cues = torch.cat([rows(small), 2 * rows(to_grid(places, self.grid)).expand_as(best), 2 * best], 2)
            hints = self.hint(cues) * (1 + self.hint_gate(sentence))[:, None]
        first = head(hints).to(places)
        if not self.refiners:
            return first

        summed = torch.stack([to_grid(f(x), fine) for f, x in zip(self.laterals, levels, strict=True)]).sum(0)
        wide = self.wide(summed)
        shares, centres = self.grouping(wide + summed, places)
        image: dict[str, Any] = {
            "learned": rows(self.narrow(wide)),
            "places": rows(places),
            "looks": looks,
            "hints": maps,
        }
        image |= {"shares": shares, "centres": centres, "distances": self.distances}
        logits, earlier = to_grid(first[:, :1], fine), [first[:, :1]]
        for refiner in self.refiners[:-1]:
            logits = logits + refiner(logits, image, sentence)
            earlier.append(logits)
        mask = resize_logits(logits, 4 * fine) + F.pixel_shuffle(
            self.refiners[-1](logits, image, sentence), 4
        )

        presence = []
        if self.presence is not None:
            flat = rows(to_grid(mask.detach(), fine))
            under = [(flat.softmax(1) * values).sum(1) for values in (image["learned"], *maps)]
            evidence = [flat.amax(1) / 4, flat.sigmoid().mean(1), sentence, under[0], *summaries, *under[1:]]
            presence = [self.presence(torch.cat(evidence, 1)).to(mask)[:, :, None, None].expand_as(mask)]
        if not self.training:
            return torch.minimum(mask, presence[0]) if presence else mask
        earlier += [first[:, 1:]] if first.shape[1] > 1 else []
        return torch.cat([mask, *(resize_logits(each, 4 * fine) for each in earlier), *presence], 1)

    def similarities(
        self, phrase: Tensor, patches: Tensor, whole: Tensor, look: Tensor, level: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Maps on the fine grid: standardised, also smoothed, and only smoothed. Then their summaries."""
        phrase, fine = 20 * F.normalize(phrase, dim=1), 2 * self.grid
        raw = torch.einsum("ed,edlhw->elhw", phrase, patches).to(phrase)
        alike = 10 * look @ F.normalize(rows(to_grid(level, self.grid)), dim=2, eps=1e-3).mT
        smooth = (alike.softmax(2) @ rows(to_grid(raw, self.grid))).mT.unflatten(2, (fine, fine)).to(raw)
        raw = to_grid(raw, fine)
        standard = [F.instance_norm(each, eps=1e-3) for each in (raw, smooth)]
        summaries = [
            (whole * phrase).sum(1, True),
            raw.amax((2, 3)),
            smooth.amax((2, 3)),
            smooth.mean((2, 3)),
        ]
        return torch.cat([*standard, smooth], 1), torch.cat(summaries, 1)
