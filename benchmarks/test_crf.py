"""DenseCRF beside pydensecrf2, on one thread each, for one 320×320 image at LSCM's settings."""

import time

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from refseg_fast.crf import refine

SIZE = 320


def blotches(rng, channels, sigma):
    noise = gaussian_filter(rng.normal(size=(SIZE, SIZE, channels)), (sigma, sigma, 0))
    return noise / noise.std()


def photo_like(rng):
    """Regions, shading and grain: the time depends on how many colours lie near each other."""
    regions = rng.uniform(40, 215, (8, 3))[blotches(rng, 8, 20).argmax(-1)]
    texture = 20 * blotches(rng, 1, 6) + 12 * blotches(rng, 1, 1) + 4 * blotches(rng, 3, 2)
    return (regions + texture).clip(0, 255).astype(np.uint8)


def refine_with_pydensecrf(image, logits):
    """Mask by mask, as LSCM calls it."""
    from pydensecrf.densecrf import DenseCRF2D

    for mask in logits:
        crf = DenseCRF2D(SIZE, SIZE, 2)
        crf.setUnaryEnergy(np.stack([np.zeros_like(mask), -mask]).reshape(2, -1))
        crf.addPairwiseGaussian(sxy=3, compat=3)
        crf.addPairwiseBilateral(sxy=20, srgb=3, rgbim=image, compat=10)
        crf.inference(5)


@pytest.mark.benchmark(timer=time.process_time)
@pytest.mark.parametrize("implementation", ["refseg_fast", "pydensecrf2"])
@pytest.mark.parametrize("masks", [1, 7])
def test_crf(benchmark, masks, implementation):
    run, rounds = refine, 15
    if implementation == "pydensecrf2":
        pytest.importorskip("pydensecrf.densecrf", reason="pydensecrf2 is not installed")
        run, rounds = refine_with_pydensecrf, 3
    rng = np.random.default_rng(0)
    image = photo_like(rng)
    logits = 2 * (blotches(rng, masks, 20) + rng.normal(size=(SIZE, SIZE, masks)))
    logits = np.ascontiguousarray(logits.transpose(2, 0, 1), np.float32)
    benchmark.group = f"crf, {masks}×{SIZE}×{SIZE}"
    benchmark.pedantic(run, (image, logits), rounds=rounds, warmup_rounds=1)
