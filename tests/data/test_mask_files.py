import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFilter

from refseg_fast.data.mask_files import read_mask_file
from refseg_fast.errors import InputError

MASK = np.zeros((48, 64), np.uint8)
MASK[6:16, 4:24] = 1
OTHER = np.roll(MASK, (20, 30), (0, 1))
WHITE = Image.fromarray(MASK * 255)
SOFT = WHITE.filter(ImageFilter.GaussianBlur(1))


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("masks") / "mask"

    def save_and_read(picture, format="PNG", value=None, **options):
        picture = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
        picture.save(path, format, **options)
        return read_mask_file(path, picture.size[::-1], value)

    return save_and_read


def through_jpeg(picture, **options):
    picture.save(encoded := io.BytesIO(), "JPEG", **options)
    return Image.open(encoded).copy()


def painted(colour, alpha, background=None):
    picture = Image.new("RGB", alpha.size, colour)
    if background:
        return Image.composite(picture, Image.new("RGB", alpha.size, background), alpha)
    picture.putalpha(alpha)
    return picture


def cris():
    values = MASK * 255
    values[6:8] -= MASK[6:8]
    return values


@pytest.mark.parametrize(
    ("picture", "options"),
    [
        (WHITE, {"format": "JPEG"}),
        (WHITE, {"format": "JPEG", "quality": 30}),
        (WHITE, {"format": "JPEG", "value": 255}),
        (WHITE.convert("RGB"), {"format": "JPEG", "value": [255, 255, 255]}),
        (WHITE.convert("CMYK"), {"format": "JPEG"}),
        (Image.fromarray(255 - MASK * 255), {"format": "JPEG", "value": 0}),
        (MASK * 128, {"format": "JPEG"}),
        (WHITE, {"format": "WEBP"}),
        (WHITE, {"format": "TIFF", "compression": "jpeg"}),
        (through_jpeg(WHITE), {}),
        (through_jpeg(WHITE), {"format": "GIF"}),
        (through_jpeg(WHITE), {"value": 255}),
        (cris(), {}),
        (cris(), {"transparency": 0}),
        (cris(), {"value": 255}),
        (painted("red", WHITE), {"format": "WEBP"}),
        (painted("white", WHITE.point(lambda alpha: alpha // 3)), {}),
        (painted("white", WHITE.point(lambda alpha: max(alpha, 1))), {}),
        (Image.fromarray(255 - MASK * 255), {"transparency": 255}),
        (Image.fromarray(MASK == 0), {"transparency": 1}),
        (Image.fromarray(MASK == 1), {"transparency": 0}),
        (Image.fromarray(MASK == 1), {"value": 1}),
        ((1 - MASK) * np.uint16(65535), {"transparency": 65535}),
        (Image.fromarray(255 - MASK * 255).convert("RGB"), {"transparency": (255, 255, 255)}),
        (MASK + np.float32(0), {"format": "TIFF"}),
        (MASK * np.float32(0.98) + np.float32(0.01) * np.roll(MASK, 1), {"format": "TIFF"}),
    ],
)
def test_lossy_and_transparent_forms_give_the_object(read, picture, options):
    assert np.array_equal(read(picture, **options), MASK)


@pytest.mark.parametrize(
    ("picture", "format"),
    [
        (SOFT, "PNG"),
        (SOFT.convert("P"), "GIF"),
        (np.asarray(SOFT) * np.uint16(257), "PNG"),
        (np.asarray(SOFT) / np.float32(255), "TIFF"),
        (painted("red", SOFT, "black"), "PNG"),
        (painted("red", SOFT), "PNG"),
        (painted("black", SOFT).convert("LA"), "PNG"),
        (Image.merge("RGBA", [SOFT] * 4), "PNG"),
        (Image.merge("LA", [SOFT, SOFT.point(lambda level: 255 * (level > 0))]), "PNG"),
    ],
)
def test_a_soft_edge_is_cut_halfway(read, picture, format):
    assert np.array_equal(read(picture, format), np.asarray(SOFT) > 127)


def thin_line(level):
    values = MASK * 255
    values[30, 10:50] = level
    return values


@pytest.mark.parametrize(
    "labels",
    [
        MASK * first + OTHER * second
        for first, second in [(1, 2), (1, 255), (128, 255), (100, 101), (240, 255)]
    ]
    + [thin_line(128), thin_line(1), MASK * 254 + 1, MASK * np.uint16(1000) + OTHER * np.uint16(1001)]
    + [MASK + (np.asarray(WHITE.filter(ImageFilter.MaxFilter(3))) - MASK * 255)],
)
def test_a_map_of_labels_needs_a_value(read, labels):
    with pytest.raises(InputError, match=r"2 labels .* mask_value"):
        read(labels)
    for value in np.unique(labels).tolist():
        assert np.array_equal(read(labels, value=value), labels == value)


@pytest.mark.parametrize(
    ("picture", "options", "message"),
    [
        (MASK * 128 + OTHER * 255, {"format": "JPEG"}, "lossy format has blurred"),
        (MASK * 128 + OTHER * 255, {"format": "JPEG", "value": 128}, "lossy format has blurred"),
        (np.dstack([MASK, OTHER, 0 * MASK]) * 255, {"format": "JPEG"}, "lossy format has blurred"),
        (MASK, {"format": "JPEG", "quality": 95}, "too dark"),
        (np.dstack([MASK, OTHER, 0 * MASK, MASK + OTHER]) * 255, {}, "2 labels"),
        (np.random.default_rng(0).integers(256, size=(48, 64), dtype=np.uint8), {}, "labels"),
        (np.dstack([MASK, MASK + OTHER]) * 255, {}, "2 labels"),
        (Image.linear_gradient("L"), {}, "labels"),
        (WHITE.filter(ImageFilter.GaussianBlur(6)).point(lambda level: level // 2), {}, "labels"),
        (np.where(MASK, 1, np.nan).astype(np.float32), {"format": "TIFF"}, "not numbers"),
        (MASK * 255, {"format": "TIFF", "save_all": True, "append_images": [SOFT.copy()]}, "several pages"),
    ],
)
def test_what_is_no_mask_is_refused(read, picture, options, message):
    with pytest.raises(InputError, match=f"mask .*{message}"):
        read(picture, **options)


def drawn(seed, blur):
    rng = np.random.default_rng(seed)
    width, height = rng.integers(40, 120, 2).tolist()
    picture = Image.new("L", (width, height))
    for _ in range(rng.integers(1, 4)):
        corner = rng.integers(-5, (width - 20, height - 20))
        draw = getattr(ImageDraw.Draw(picture), rng.choice(["ellipse", "rectangle"]))
        draw([*corner, *corner + rng.integers(18, 40, 2)], 255)
    return picture.filter(ImageFilter.GaussianBlur(blur))


LOSSLESS = [{"format": name} for name in ("PNG", "TIFF", "BMP", "GIF", "PPM")] + [
    {"format": "WEBP", "lossless": True}
]
LOSSY = [{"format": name, "quality": quality} for name in ("JPEG", "WEBP") for quality in (40, 75, 95)]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.integers(0, 10**6),
    st.sampled_from([0, 0.5, 1, 3]),
    st.sampled_from(["white", "grey", "red", "lime", "#808000", "#010101"]),
    st.sampled_from(["black", None]),
    st.sampled_from(LOSSLESS + LOSSY),
)
def test_any_saved_mask_gives_its_object_or_a_refusal(read, seed, blur, colour, background, options):
    alpha = drawn(seed, 0 if colour == "#010101" else blur)
    has_alpha = options["format"] in ("PNG", "TIFF", "WEBP")
    picture = painted(colour, alpha, background if has_alpha else "black")
    truth = Image.fromarray(np.asarray(alpha) > 127).convert("L")
    try:
        found = read(picture, **options)
    except InputError:
        assert options in LOSSY and colour != "white"
        return
    is_lost = colour == "#010101" and options in LOSSY and not found.any()
    # Rounding and lossy colour may move the edge, by less than a pixel.
    inner, outer = (
        np.asarray(truth.filter(f(3))) > 0 for f in (ImageFilter.MinFilter, ImageFilter.MaxFilter)
    )
    assert is_lost or ((inner <= found).all() and (found <= outer).all())
    if options in LOSSLESS and not blur:
        assert np.array_equal(found, np.asarray(truth) > 0)
