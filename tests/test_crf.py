import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.special import expit

from refseg_fast._native import bindings
from refseg_fast.crf import refine

LSCM = {
    "steps": 5,
    "smoothness_sigma": 3,
    "smoothness_weight": 3,
    "appearance_sigma": 20,
    "color_sigma": 3,
    "appearance_weight": 10,
}


def scene(height=45, width=62, masks=3):
    """Grainy regions of one colour each, noisy logits for unions of them, and the true masks."""
    rng = np.random.default_rng(0)
    rows, columns = np.mgrid[:height, :width]
    centers = rng.random((12, 2, 1, 1))
    regions = np.hypot(rows / height - centers[:, 0], columns / width - centers[:, 1]).argmin(0)
    image = rng.uniform(0, 255, (12, 3))[regions] + rng.normal(0, 2, (height, width, 3))
    truth = np.stack([rng.permutation(12)[regions] < 5 for _ in range(masks)])
    return image.clip(0, 255).astype(np.uint8), noisy_logits(truth), truth


def noisy_logits(masks):
    noise = np.random.default_rng(1).normal(0, 2, masks.shape)
    return (np.where(masks, 1.5, -1.5) + noise).astype(np.float32)


@pytest.fixture(scope="module")
def oracle():
    """pydensecrf2's probabilities of the object."""
    densecrf = pytest.importorskip("pydensecrf.densecrf", reason="pydensecrf2 is not installed")

    def probabilities(image, logits, settings):
        crf = densecrf.DenseCRF2D(image.shape[1], image.shape[0], 2)
        crf.setUnaryEnergy(np.stack([np.zeros_like(logits), -logits]).reshape(2, -1))
        crf.addPairwiseGaussian(settings["smoothness_sigma"], settings["smoothness_weight"])
        crf.addPairwiseBilateral(
            settings["appearance_sigma"], settings["color_sigma"], image, settings["appearance_weight"]
        )
        return np.array(crf.inference(settings["steps"]))[1].reshape(logits.shape)

    return probabilities


def assert_agrees(oracle, image, logits, **changes):
    ours = expit(refine(image, logits, **changes))
    theirs = np.stack([oracle(image, mask, LSCM | changes) for mask in logits])
    assert ((theirs > 0.5) != (logits > 0)).mean() > 0.05, "the CRF changes too little to compare"
    assert ((ours > 0.5) == (theirs > 0.5)).mean(axis=(1, 2)).min() >= 0.998
    assert np.abs(ours - theirs).mean() < 1e-4


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"steps": 1},
        {"smoothness_sigma": 1.3, "appearance_weight": 0},
        {"appearance_sigma": 7, "smoothness_weight": 0},
        {"color_sigma": 40, "appearance_weight": 4, "smoothness_weight": 1, "steps": 8},
    ],
    ids=str,
)
def test_agrees_with_pydensecrf_on_a_generated_image(oracle, changes):
    image, logits, _ = scene(96, 131)
    assert_agrees(oracle, image, logits, **changes)


def test_agrees_with_pydensecrf_on_black_padding(oracle):
    # Black lies exactly on the faces between simplices, so the way ties are broken shows.
    image, logits, _ = scene(96, 96)
    image[:30] = image[-30:] = 0
    assert_agrees(oracle, image, logits, steps=1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools.mask")
def test_agrees_with_pydensecrf_on_photos(oracle, shared_data):
    from pycocotools import mask as coco_mask

    coco = json.loads((shared_data / "refer/refcoco/instances.json").read_text())
    for record in coco["images"][:4]:
        outlined = (
            annotation
            for annotation in coco["annotations"]
            if annotation["image_id"] == record["id"] and isinstance(annotation["segmentation"], list)
        )
        polygons = max(outlined, key=lambda annotation: annotation["area"])["segmentation"]
        mask = coco_mask.decode(coco_mask.frPyObjects(polygons, record["height"], record["width"])).any(-1)
        with Image.open(next((shared_data / "refer/images").rglob(record["file_name"]))) as photo:
            assert_agrees(oracle, np.array(photo.convert("RGB")), noisy_logits(mask[None]))


@pytest.mark.parametrize("kernel", ["smoothness", "appearance"])
def test_one_step_approximates_the_exact_gaussian(kernel):
    rng = np.random.default_rng(0)
    image = (128 + 60 * gaussian_filter(rng.normal(size=(32, 40, 3)), (3, 3, 0))).astype(np.uint8)
    logits = 20 * gaussian_filter(rng.normal(size=(1, 32, 40)), (0, 2, 2))
    positions = np.indices((32, 40)).reshape(2, -1).T
    features = {
        "smoothness": positions / LSCM["smoothness_sigma"],
        "appearance": np.c_[positions / LSCM["appearance_sigma"], image.reshape(-1, 3) / LSCM["color_sigma"]],
    }[kernel]
    gaussian = np.exp(-0.5 * np.square(features[:, None] - features).sum(-1))
    scale = gaussian.sum(1) ** -0.5
    exact = scale * (gaussian @ (scale * np.tanh(logits.ravel() / 2)))

    weights = {"smoothness_weight": 0, "appearance_weight": 0} | {f"{kernel}_weight": 1}
    filtered = (refine(image, logits, steps=1, **weights) - logits).ravel()
    assert np.linalg.norm(filtered - exact) < 0.1 * np.linalg.norm(exact)


def test_recovers_regions_from_noise():
    image, logits, truth = scene()
    assert ((logits > 0) == truth).mean() < 0.8
    assert ((refine(image, logits) > 0) == truth).mean() > 0.99


@pytest.mark.parametrize("masks", [2, 4, 5, 8, 9, 19])
def test_a_mask_does_not_depend_on_the_others(masks):
    image, logits, _ = scene(masks=masks)
    logits[0] *= np.inf
    assert_array_equal(refine(image, logits), [refine(image, mask[None])[0] for mask in logits])


def alone(logits):
    """The result for pixels that are out of each other's reach, where both filters are the identity."""
    refined = logits
    for _ in range(LSCM["steps"]):
        refined = logits + (LSCM["smoothness_weight"] + LSCM["appearance_weight"]) * np.tanh(refined / 2)
    return refined


def test_one_pixel():
    logits = np.array([-2, -1e-4, 0, 1e-5, 0.3]).reshape(-1, 1, 1)
    assert_allclose(refine(np.full((1, 1, 3), 77, np.uint8), logits), alone(logits), rtol=1e-5)


def test_keys_stay_distinct_on_a_vast_lattice():
    # Some 10¹⁸ cells, far more than any photo has. Two pixels that shared a key would mix.
    rng = np.random.default_rng(0)
    image = rng.integers(0, 256, (200, 200, 3), np.uint8)
    logits = rng.normal(size=(1, 200, 200))
    refined = refine(image, logits, smoothness_sigma=0.02, appearance_sigma=0.02, color_sigma=0.07)
    assert_allclose(refined, alone(logits), rtol=1e-4)


@pytest.mark.parametrize("shape", [(1, 300_000), (300_000, 1)])
def test_far_pixels_do_not_interact(shape):
    # Long enough that 16-bit coordinates would wrap around.
    image, logits = np.zeros((*shape, 3), np.uint8), np.zeros((1, *shape), np.float32)
    logits.flat[-1] = 5
    reached = np.flatnonzero(refine(image, logits, steps=1))
    assert 20 < logits.size - reached.min() < 200


@pytest.mark.parametrize("size", [1e4, np.finfo(np.float32).max, 1e300, np.inf])
@pytest.mark.filterwarnings("error")
def test_huge_logits_pin_their_pixels(size):
    image, logits, _ = scene()
    pinned = np.abs(logits) > 3
    refined = refine(image, np.where(pinned, np.copysign(size, logits, dtype=float), logits))
    certain = refine(image, np.where(pinned, np.copysign(100, logits), logits))
    assert_array_equal(refined[~pinned], certain[~pinned])
    assert (refined[pinned] * np.sign(logits[pinned]) > 9000).all()


@pytest.mark.parametrize("shape", [(0, 4, 5), (2, 0, 5), (2, 4, 0)])
def test_empty_input(shape):
    refined = refine(np.zeros((*shape[1:], 3), np.uint8), np.zeros(shape))
    assert (refined.shape, refined.dtype) == (shape, np.float32)


@pytest.mark.parametrize("changes", [{"steps": 0}, {"smoothness_weight": 0, "appearance_weight": 0}], ids=str)
def test_switched_off_it_returns_a_copy(changes):
    image, logits, _ = scene()
    refined = refine(image, logits, **changes)
    assert_array_equal(refined, logits)
    assert not np.shares_memory(refined, logits)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", ">f4"])
def test_any_strides_and_float_type(dtype):
    image, logits, _ = scene()
    image, logits = image[::-1, ::2, ::-1], np.asfortranarray(logits, dtype)[:, ::-1, ::2]
    refined = refine(image, logits)
    assert refined.dtype == np.float32
    assert_array_equal(refined, refine(image.copy(), np.ascontiguousarray(logits, np.float32)))


def test_inputs_are_left_alone():
    image, logits, _ = scene()
    image.flags.writeable = logits.flags.writeable = False
    refine(image, logits)
    assert_array_equal(image, scene()[0])
    assert_array_equal(logits, scene()[1])


IMAGE, LOGITS = np.zeros((4, 5, 3), np.uint8), np.zeros((2, 4, 5), np.float32)
ONE_NAN = np.where(np.arange(40).reshape(2, 4, 5) == 27, np.nan, np.inf)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"image": IMAGE / 255}, TypeError, "image is float64: pass uint8"),
        ({"image": IMAGE[..., 0]}, ValueError, "pass RGB"),
        ({"image": IMAGE.transpose(2, 0, 1)}, ValueError, "channels last"),
        ({"logits": LOGITS > 0}, TypeError, "logits are bool"),
        ({"logits": LOGITS[0]}, ValueError, r"logits\[None\]"),
        ({"logits": LOGITS[:, :2]}, ValueError, "resize"),
        ({"logits": ONE_NAN}, ValueError, r"logits\[1\] holds NaN"),
        ({"steps": -1}, ValueError, "steps is -1"),
        ({"steps": 2.5}, ValueError, "whole number"),
        ({"color_sigma": 0}, ValueError, "color_sigma is 0"),
        ({"appearance_sigma": np.nan}, ValueError, "appearance_sigma is nan"),
        ({"smoothness_weight": np.inf}, ValueError, "smoothness_weight is inf"),
        ({"smoothness_sigma": 1e-320}, ValueError, "sigmas are too small"),
        ({"appearance_sigma": 1e-3, "color_sigma": 1e-3}, ValueError, "sigmas are too small"),
    ],
)
def test_errors(arguments, error, message):
    with pytest.raises(error, match=message):
        refine(**{"image": IMAGE, "logits": LOGITS} | arguments)


def test_threads_do_not_disturb_each_other():
    images, logits, _ = zip(*(scene(60 + size, 90 - size) for size in range(12)), strict=True)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(refine, images, logits))
    for refined, expected in zip(together, map(refine, images, logits), strict=True):
        assert_array_equal(refined, expected)


def test_releases_the_gil():
    image, logits, _ = scene(200, 200)
    refine(image, logits)
    refine_crf, interrupted, gave_up = bindings().refine_crf, threading.Event(), threading.Event()

    def work():
        for _ in range(200):
            refine_crf(image, logits, **LSCM)
            if interrupted.is_set():
                return
        gave_up.set()

    # With no forced switches, this thread runs again only when the worker lets go of the GIL, or ends.
    worker, interval = threading.Thread(target=work), sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        worker.start()
        interrupted.set()
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert not gave_up.is_set()


def test_does_not_import_torch():
    script = (
        "import sys, numpy; from refseg_fast.crf import refine;"
        "refine(numpy.zeros((2, 2, 3), 'uint8'), numpy.zeros((1, 2, 2))); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], check=True)
