import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from refseg_fast.data.image_files import read_image, read_preview
from refseg_fast.errors import InputError

GREY = np.tile(np.linspace(0, 255, 48).astype(np.uint8), (32, 1))
NOISE = np.random.default_rng(0).integers(256, size=(32, 48, 3), dtype=np.uint8)


def saved(pixels, format, **options):
    Image.fromarray(pixels).save(content := io.BytesIO(), format, **options)
    return content.getvalue()


def exif(*tags):
    """Each tag is a number, a type, a count and four bytes."""
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


def deep_colour_png(values):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = b"IHDR" + struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT" + zlib.compress(rows)) + chunk(b"IEND")


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize(("dtype", "format"), [(np.uint16, "PNG"), (">u2", "TIFF"), (np.int32, "TIFF")])
def test_deep_greys_fill_the_range(bits, dtype, format):
    values = (GREY.astype(int) << bits - 8).astype(dtype)
    assert np.array_equal(read_image(saved(values, format))[..., 0], GREY)


def test_deep_colours_that_fill_the_range():
    assert np.array_equal(read_image(deep_colour_png(NOISE.astype(int) * 257)), NOISE)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_every_orientation_in_preparation_and_in_loading(tmp_path, format, orientation):
    content = saved(NOISE, format, exif=exif((274, 3, 1, bytes([orientation]))))
    (tmp_path / "photo").write_bytes(content)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
    assert np.array_equal(read_image(tmp_path / "photo"), expected)
    assert read_preview(tmp_path / "photo", upright=True)[1] == expected.shape[:2]


@pytest.mark.parametrize("odd_tag", [(282, 2, 3, b"72"), (271, 3, 1, b"\1"), (34665, 4, 1, b"\xff\xff")])
def test_only_the_orientation_is_read(odd_tag):
    content = saved(NOISE, "JPEG", exif=exif((274, 3, 1, b"\6"), odd_tag))
    expected = np.rot90(read_image(saved(NOISE, "JPEG")), -1)
    assert np.array_equal(read_image(content), expected)
    assert np.array_equal(read_image(Image.open(io.BytesIO(content))), expected)


@pytest.mark.parametrize(
    "tags", [b"not tags at all", exif((274, 3, 1, b"\6"))[:13], exif((274, 3, 1, b"\x63"))]
)
def test_damaged_tags_are_no_tags(tags):
    assert np.array_equal(read_image(saved(NOISE, "PNG", exif=tags)), NOISE)


@pytest.mark.parametrize("form", [bytes, bytearray, io.BytesIO])
def test_a_file_in_memory(form):
    assert np.array_equal(read_image(form(saved(NOISE, "PNG"))), NOISE)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(saved(GREY.astype(np.float32), "TIFF"), "is floating-point", id="float"),
        pytest.param(saved(GREY.astype(np.int32) - 9, "TIFF"), "has values from -9 to 246", id="signed"),
        pytest.param(saved(GREY.astype(np.int32) << 20, "TIFF"), "has values from 0 to", id="32 bits"),
        pytest.param(deep_colour_png(NOISE.astype(int) * 16), "has 16-bit colours", id="12-bit colour"),
        pytest.param(saved(NOISE, "JPEG")[:-300], "cannot be read", id="truncated"),
    ],
)
def test_preparation_loading_and_prediction_refuse_alike(tmp_path, content, message):
    path = tmp_path / "photo"
    path.write_bytes(content)
    with pytest.raises(InputError, match=f"photo {message}"):
        read_preview(path, upright=True)
    with Image.open(path) as opened:
        for source in (path, opened, content):
            with pytest.raises(InputError, match=f"(photo|the image) {message}"):
                read_image(source)
