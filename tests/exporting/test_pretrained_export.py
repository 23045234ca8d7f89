import shutil

import numpy as np
import torch

import refseg_fast
from refseg_fast.checkpoints import Checkpoint, save_checkpoint
from refseg_fast.data.shapes import ShapeScene
from refseg_fast.encoders import TextConfig, build_text_encoder
from refseg_fast.encoders.pretrained_text import piece_vocabulary
from refseg_fast.models import build_model
from refseg_fast.text.tokenizer import Tokenizer
from tests.launch import parse_config
from tests.pretrained import base_flags, save_encoder, saved_model

PHOTO = ShapeScene("val", 0).image()
TEXTS = ["red circle on the left", "triangle"]


def test_an_export_holds_its_encoders(export, tmp_path):
    from examples.run_exported import ids_and_parents

    folders = [save_encoder(tmp_path / family, family) for family in ("dinov2", "siglip")]
    tokenizer = saved_model(tmp_path / "run", *folders).tokenizer
    (tmp_path / "run/encoder_folders.txt").write_text("\n".join(folders))
    expected = refseg_fast.load(tmp_path / "run", "cpu", precision="float32").predict(PHOTO, TEXTS)
    export(tmp_path / "run", tmp_path / "exported")
    for folder in folders:
        shutil.rmtree(folder)
    found = refseg_fast.load(tmp_path / "exported", precision="float32").predict(PHOTO, TEXTS)
    np.testing.assert_allclose(found.coarse, expected.coarse, atol=1e-5)
    assert not np.allclose(*expected.coarse, atol=1e-4)
    assert ids_and_parents(TEXTS[1], tokenizer.stored())[0] == tokenizer(TEXTS[1]).ids[0].tolist()


def test_a_masked_text_encoder_is_traced_for_any_padding(tmp_path):
    encoder = build_text_encoder(TextConfig(encoder=save_encoder(tmp_path, "bert")), 0, 8).eval()
    traced = torch.export.export(encoder, (torch.full((2, 20), 7),)).module()
    tokens = torch.tensor([[9, 8, 1] + [0] * 17, [6] * 20])
    torch.testing.assert_close(traced(tokens), encoder(tokens), rtol=1e-4, atol=1e-4)


def test_an_export_of_base_gives_the_same_masks_and_scores(export, tmp_path):
    flags = base_flags(tmp_path)
    config = parse_config(["--preset", "base", *flags]).model
    tokenizer = Tokenizer("rules", piece_vocabulary(config.text.encoder), 20)
    torch.manual_seed(0)
    built = build_model(config, len(tokenizer.vocabulary), pretrained=True).eval().requires_grad_(False)
    built.additions.presence[-1].bias.fill_(0.7)
    for refiner in built.additions.refiners:
        refiner.output.weight.normal_(0, 0.2)
    save_checkpoint(
        tmp_path / "model.safetensors", Checkpoint(built, tokenizer, training={"absent_phrases": True})
    )
    (tmp_path / "encoder_folders.txt").write_text("dinov2\nsiglip")
    export(tmp_path / "model.safetensors", tmp_path / "exported")
    expected, exported = (
        refseg_fast.load(path, "cpu", precision="float32") for path in (tmp_path, tmp_path / "exported")
    )
    encoded = exported.encode(PHOTO)
    exported.encode(PHOTO[::-1])
    found, expected = exported.predict(encoded, TEXTS), expected.predict(PHOTO, TEXTS)
    assert found.edges and expected.probabilities.std() > 0.01
    np.testing.assert_allclose(found.probabilities, expected.probabilities, atol=1e-3)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-4)
