"""Generated stand-ins for photos, so that the benchmarks need no data."""

import numpy as np
import torch
import torch.nn.functional as F


def blotches(rng, height, width, channels, size):
    """Smooth noise `[H,W,C]` of unit variance."""
    coarse = torch.from_numpy(rng.normal(size=(1, channels, height // size + 2, width // size + 2)))
    noise = F.interpolate(coarse, (height, width), mode="bicubic")[0].permute(1, 2, 0).numpy()
    return noise / noise.std()


def photo(height, width, seed):
    """Regions, shading and grain: a JPEG's and a CRF's time depend on how the colours vary."""
    rng = np.random.default_rng(seed)
    regions = rng.uniform(40, 215, (8, 3))[blotches(rng, height, width, 8, 60).argmax(-1)]
    texture = sum(
        strength * blotches(rng, height, width, *shape)
        for strength, *shape in [(20, 1, 18), (12, 1, 3), (4, 3, 6)]
    )
    return np.ascontiguousarray((regions + texture).clip(0, 255), np.uint8)
