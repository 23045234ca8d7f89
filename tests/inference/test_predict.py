import dataclasses
import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import refseg_fast
from refseg_fast import checkpoints, predict
from refseg_fast.data import masks
from refseg_fast.data.image_files import read_image
from refseg_fast.data.shapes import ShapeScene
from refseg_fast.errors import InputError
from refseg_fast.inference.segmenter import PhraseWarning
from refseg_fast.models import build_model
from tests.launch import finish, start

PICTURE = ShapeScene("val", 0).image()[:100]
GREY = np.array(Image.fromarray(PICTURE).convert("L"))
# Choosing a palette may move colours, so a GIF is compared with the palette's.
PALETTED = Image.fromarray(PICTURE).quantize()


@pytest.fixture(scope="module", params=["vlt", "lscm"])
def segmenter(request, trained):
    return refseg_fast.load(trained[request.param], "cpu")


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(PICTURE).save(tmp_path / "mon été.PNG")
    return tmp_path / "mon été.PNG"


def test_the_file_alone_and_every_form_of_input(trained, photo, tmp_path):
    segmenter = refseg_fast.load(shutil.copy(trained["lscm"] / "model.safetensors", tmp_path), "cpu")
    result = segmenter.predict(photo, ["red circle", "the large square on the left"])
    assert (result.masks.shape, result.masks.dtype, result.probabilities.dtype) == (
        (2, 100, 128),
        bool,
        np.float32,
    )
    assert 0 < result.masks.mean() < 1
    assert np.array_equal(result.masks, result.probabilities > 0.5)
    for image in (str(photo), PICTURE, Image.fromarray(PICTURE), PICTURE[:, ::-1].copy()[:, ::-1]):
        np.testing.assert_allclose(
            segmenter.predict(image, "red circle").probabilities, result.probabilities[:1], atol=1e-5
        )


def turned(path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(PICTURE)).save(path, "PNG", exif=exif)


@pytest.mark.parametrize(
    ("save", "expected"),
    [
        (lambda path: Image.fromarray(GREY).save(path, "PNG"), GREY[..., None]),
        (lambda path: Image.fromarray(GREY * np.uint16(257)).save(path, "PNG"), GREY[..., None]),
        (lambda path: PALETTED.save(path, "GIF"), np.array(PALETTED.convert("RGB"))),
        (lambda path: Image.fromarray(PICTURE).convert("RGBA").save(path, "PNG"), PICTURE),
        (lambda path: Image.new("RGBA", (128, 100)).save(path, "PNG"), 255),
        (lambda path: Image.fromarray(PICTURE).convert("CMYK").save(path, "JPEG", quality=100), PICTURE),
        (turned, PICTURE),
    ],
)
def test_images_as_people_have_them(tmp_path, save, expected):
    save(tmp_path / "photo.JPG")
    image = read_image(tmp_path / "photo.JPG")
    assert image.shape == PICTURE.shape
    assert np.abs(image.astype(int) - expected).max() <= 2
    assert np.array_equal(read_image(Image.open(tmp_path / "photo.JPG")), image)


@pytest.mark.parametrize("size", [(3, 900), (1, 1), (5000, 10_000)])
def test_extreme_sizes(segmenter, size):
    assert segmenter.predict(np.zeros(size, np.uint8), "circle").masks.shape == (1, *size)


def test_too_many_pixels_are_refused_before_decoding(tmp_path):
    (tmp_path / "huge.ppm").write_bytes(b"P6 20000 20000 255\n")
    with pytest.raises(InputError, match="more than 178 megapixels"):
        read_image(tmp_path / "huge.ppm")


def test_text_as_people_type_it(segmenter):
    typed = ["red circle", "  Red\u00a0 CIRCLE. ", "\ufeffred\tcircle\n", "ｒｅｄ circle ."]
    assert len({phrase.sentence.__repr__() for phrase in segmenter.read(typed)}) == 1
    with pytest.warns(PhraseWarning, match="does not know: 猫, !"):
        segmenter.predict(PICTURE, "red 猫!")
    with pytest.warns(PhraseWarning, match="cut to its first 20 words"):
        assert segmenter.predict(PICTURE, "red " * 23).phrases[0].cut_words == ["red"] * 3
    for texts, message in [
        (["red", " \u00a0"], "phrase 2 is blank"),
        ([], "one or more"),
        ("a" * 2001, "limit is 2,000"),
    ]:
        with pytest.raises(InputError, match=message):
            segmenter.predict(PICTURE, texts)


def test_a_thousand_phrases_share_one_image_pass_in_small_batches(segmenter):
    sizes = []
    modules = (segmenter.model.backbone, segmenter.model.text)
    hooks = [
        module.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0]))) for module in modules
    ]
    result = segmenter.predict(np.zeros((2000, 2000), np.uint8), ["red circle"] * 1000)
    for hook in hooks:
        hook.remove()
    assert (sizes[0], sum(sizes[1:]), max(sizes)) == (1, 1000, 16)
    # A refining round doubles the side of the logits.
    assert result.coarse.nbytes < (20e6 if segmenter.model.config.additions.refine else 10e6)


@pytest.mark.parametrize("model", ["vlt", "lscm"])
def test_command(trained, photo, tmp_path, capsys, model):
    texts = ["black/white cat", "[red] $\\x$ \x1b[2J", "../../red circle", "black white cat"]
    out = tmp_path / "out"
    assert (
        predict.main([str(trained[model]), str(photo), *texts, "--out", str(out), "--rle", "--explain"]) == 0
    )
    printed = capsys.readouterr()
    assert "[red]" in printed.err and "\x1b" not in printed.err
    assert len(list(out.iterdir())) == 4 * len(texts)
    segmenter = refseg_fast.load(trained[model])
    expected = segmenter.segment(PICTURE, segmenter.read(texts)).masks
    for path, text, mask in zip(printed.out.splitlines(), texts, expected, strict=True):
        assert np.array_equal(np.array(Image.open(path)), mask * 255)
        entry = json.loads((out / path.replace(".mask.png", ".rle.json")).read_text())
        assert entry["text"] == text
        assert np.array_equal(masks.decode(**entry["segmentation"]), mask)


def test_a_folder_with_a_broken_image(trained, photo, tmp_path, capsys):
    shutil.copy(photo, tmp_path / "mon été.jpg")
    (tmp_path / "cut.png").write_bytes(photo.read_bytes()[:200])
    (tmp_path / "notes.txt").touch()
    for _ in range(2):  # The first run's results are not the second's images.
        assert predict.main([str(trained["vlt"]), str(tmp_path), "circle", "--out", str(tmp_path)]) == 1
        assert len(list(tmp_path.glob("*.mask.png"))) == 2
    assert "cut.png cannot be read" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("a.jpg b.JPG red", ["a.red", "b.red"]),
        ("a.jpg red b.JPG a.jpg", ["a.red", "b.red"]),
        ("a.jpg cats red", ["a.cats", "a.red"]),
        ("a.jpg cats/ logo.png", ["a.logo-png", "c.logo-png"]),
        ("cats dogs cats", ["c.cats", "d.cats"]),
        ("a.jpg gone.jpg b.JPG red", ["a.red", "b.red"]),
    ],
)
def test_images_are_told_from_phrases(trained, photo, tmp_path, monkeypatch, arguments, expected):
    monkeypatch.chdir(tmp_path)
    for name in ("a.jpg", "b.JPG", "cats/c.png", "dogs/d.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(photo, name)
    assert predict.main([str(trained["vlt"]), *arguments.split()]) == int("gone" in arguments)
    assert sorted(p.name.rsplit(".", 3)[0] for p in tmp_path.glob("predictions/*.mask.png")) == expected


def test_arguments_that_cannot_be_meant(trained, photo, tmp_path):
    for arguments, message in [
        ([photo, "dog", "cat"], "the first argument is a model"),
        ([photo, "dog"], "the first argument is a model"),
        ([trained["vlt"], photo, photo], "no phrase"),
        ([trained["vlt"], photo, "dog", "--point", 1, 1], "--point is for --explain"),
        ([trained["lscm"], photo, "dog", "--explain", "--point", 1, 1], "--point is for --explain"),
    ]:
        with pytest.raises(InputError, match=message):
            predict.main([*map(str, arguments), "--out", str(tmp_path)])


def test_only_the_same_prediction_replaces_a_mask(trained, photo, tmp_path):
    def count(model):
        predict.main([str(model), str(frame), "red", "--out", str(tmp_path / "out")])
        return len(list(tmp_path.glob("out/*.mask.png")))

    frame, copy = shutil.copy(photo, tmp_path / "frame.png"), tmp_path / "copy.safetensors"
    shutil.copy(trained["vlt"] / "model.safetensors", copy)
    assert [count(trained["vlt"]), count(copy), count(trained["lscm"])] == [1, 1, 2]
    retrained = checkpoints.load_checkpoint(copy)
    next(retrained.model.parameters()).data += 0.1
    checkpoints.save_checkpoint(copy, retrained)
    assert count(copy) == 3
    Image.new("RGB", (8, 8)).save(frame)
    assert count(copy) == 4


def test_bad_checkpoints(trained, tmp_path):
    (tmp_path / "cut").write_bytes((trained["vlt"] / "model.safetensors").read_bytes()[:-99])
    torch.save({}, tmp_path / "pickled")
    safetensors.torch.save_file({"a": torch.ones(1)}, tmp_path / "foreign")
    newer = json.dumps({"format": checkpoints.FORMAT_VERSION + 1})
    safetensors.torch.save_file({}, tmp_path / "newer", {"refseg_fast": newer})
    messages = {
        "cut": "cut short",
        "pickled": "not a safetensors",
        "foreign": "not written by",
        "newer": "upgrade",
        "": "no checkpoint",
    }
    description = checkpoints.read_description(trained["vlt"])
    for name, damage, message in [
        ("wordless", {"vocabulary": None}, "damaged, as it has no vocabulary"),
        ("endless", {"format": float("inf")}, "not written by"),
        ("vast", {"config": description["config"] | {"image_size": 2**99}}, "does not match"),
    ]:
        metadata = {"refseg_fast": json.dumps(description | damage)}
        safetensors.torch.save_file({}, tmp_path / name, metadata)
        messages[name] = message
    for name, message in messages.items():
        with pytest.raises(InputError, match=message):
            refseg_fast.load(tmp_path / name)


@pytest.mark.parametrize(
    "arguments", [["predict", "nowhere", "a.png", "cat"], ["evaluate", "--nonsense"], ["train", "--sed", "1"]]
)
def test_a_mistake_ends_in_one_line(tmp_path, arguments):
    _, err = finish(start("-m", f"refseg_fast.{arguments[0]}", *arguments[1:], cwd=tmp_path), code=1)
    assert err.startswith("error: ") and err.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_a_replaced_model_brings_its_own_size(trained, photo):
    segmenter = refseg_fast.load(trained["vlt"], "cpu")
    other = segmenter.with_precision("float32")
    config = dataclasses.replace(segmenter.model.config, image_size=96)
    segmenter.model = build_model(config, len(segmenter.tokenizer.vocabulary)).eval()
    assert segmenter.predict(photo, "circle").placement.side == 96
    assert other.predict(photo, "circle").placement.side == 64
