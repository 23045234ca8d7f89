"""DenseCRF beside pydensecrf2, on one thread each, for one 320×320 image at LSCM's settings."""

import numpy as np
import pytest

from benchmarks.photos import blotches, photo
from refseg_fast.crf import refine

densecrf = pytest.importorskip("pydensecrf.densecrf", reason="no pydensecrf2: see docs/contributing.md")

SIZE = 320


def refine_with_pydensecrf(image, logits):
    """Mask by mask, as LSCM calls it."""
    for mask in logits:
        crf = densecrf.DenseCRF2D(SIZE, SIZE, 2)
        crf.setUnaryEnergy(np.stack([np.zeros_like(mask), -mask]).reshape(2, -1))
        crf.addPairwiseGaussian(sxy=3, compat=3)
        crf.addPairwiseBilateral(sxy=20, srgb=3, rgbim=image, compat=10)
        yield np.array(crf.inference(5))[1].reshape(SIZE, SIZE) > 0.5


@pytest.mark.parametrize(("masks", "target"), [(1, 2), (7, 8)])
def test_crf(compare, masks, target):
    rng, image = np.random.default_rng(0), photo(SIZE, SIZE, seed=0)
    logits = 2 * (blotches(rng, SIZE, SIZE, masks, 60) + rng.normal(size=(SIZE, SIZE, masks)))
    logits = np.ascontiguousarray(logits.transpose(2, 0, 1), np.float32)
    sides = {
        "ours": lambda: refine(image, logits) > 0,
        "eager": lambda: list(refine_with_pydensecrf(image, logits)),
    }
    assert (sides["ours"]() == sides["eager"]()).mean() >= 0.998
    compare(
        "DenseCRF (eager is pydensecrf2)", f"320×320, E={masks}, one thread", sides, rounds=3, target=target
    )
