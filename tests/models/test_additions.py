"""The base preset's additions, on tiny encoders of the same families."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import refseg_fast
from refseg_fast.checkpoints import load_checkpoint, read_description
from refseg_fast.encoders.aligned import AlignedEncoder
from refseg_fast.errors import InputError
from refseg_fast.models import build_model
from refseg_fast.reference import twin
from refseg_fast.training.objective import summed_loss
from refseg_fast.training.recipe import Recipe
from tests.launch import parse_config, train
from tests.models.test_models import IMAGE_INDEX, PARENTS, TOKENS, images
from tests.parity import assert_matches_reference
from tests.pretrained import MEAN, STD, base_flags, library_model, save_encoder

NO_REFINING = ("--additions.refine", 0, "--additions.presence", "false")
VARIANTS = [
    ("vlt", ()),
    ("lscm", ()),
    ("vlt", NO_REFINING),
    ("lscm", ("--additions.refine", 1, "--additions.presence", "false", "--text.recurrent", "false")),
    ("vlt", ("--additions.similarity", "false", "--additions.refine", 3)),
]


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    return base_flags(tmp_path_factory.mktemp("encoders"))


def built(name, flags):
    config = parse_config(["--model", name, "--preset", "base", *flags, "--backbone.dropout", 0])
    if name == "vlt":
        config.model.head.dropout = 0
    torch.manual_seed(0)
    return build_model(config.model, 100, pretrained=True)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("name", "changes"), VARIANTS, ids=str)
def test_they_match_the_reference(flags, name, changes, training):
    model = built(name, [*flags, *changes]).double().train(training)
    if name == "lscm":
        model.level_heads.requires_grad_(training)
    assert_matches_reference(model, images(96), TOKENS, PARENTS, IMAGE_INDEX, tolerance=1e-6)


@pytest.mark.parametrize("name", ["vlt", "lscm"])
def test_in_bfloat16_they_stay_near_the_reference(flags, name):
    model = built(name, flags).eval()
    inputs = (images(96), TOKENS, PARENTS, IMAGE_INDEX)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        found = model(*inputs), twin(model)(*inputs)
    for logits in found:
        torch.testing.assert_close(logits, twin(model)(*inputs), atol=0.05, rtol=0)


def test_embeddings_are_siglips_own(tmp_path):
    pixels, siglip = images(32), library_model("siglip")
    patches, whole = AlignedEncoder(save_encoder(tmp_path, "siglip"))(pixels)
    normalised = (pixels / 255 - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)
    expected = siglip.vision_model(normalised)
    torch.testing.assert_close(whole, F.normalize(expected.pooler_output), atol=1e-5, rtol=0)
    # The pooling head, given one patch alone.
    alone = siglip.vision_model.head(expected.last_hidden_state[:, 6:7])
    torch.testing.assert_close(patches[:, :, -1, 1, 2], F.normalize(alone), atol=1e-5, rtol=0)


def test_a_phrase_that_is_judged_absent_has_an_empty_mask(flags):
    model = built("vlt", flags).eval().requires_grad_(False)
    model.additions.refiners[-1].output.bias.fill_(9)
    model.additions.presence[-1].weight.zero_()
    for presence in (-2.0, 3.0):
        model.additions.presence[-1].bias.fill_(presence)
        torch.testing.assert_close(model(images(96), TOKENS, PARENTS, IMAGE_INDEX).amax().item(), presence)


def test_presence_has_its_own_loss_and_absent_phrases_no_dice():
    logits, masks = torch.zeros(2, 2, 4, 4), torch.zeros(2, 4, 4, dtype=torch.uint8)
    logits[:, 1], masks[0, :2] = 1, 255
    dice = 1 - (2 * 4 + 1) / (8 + 8 + 1)
    presence = np.log1p(np.exp(-1)) + np.log1p(np.e)
    found = summed_loss(logits, masks, Recipe(dice=2), presence=True)
    assert found.item() == pytest.approx(2 * np.log(2) + 2 * dice + 0.3 * presence)


@pytest.mark.parametrize("name", ["vlt", "lscm"])
def test_the_final_mask_keeps_a_share_of_the_loss_with_the_most_rounds(flags, name):
    with pytest.raises(InputError, match=r"additions\.refine must be at most 3"):
        built(name, [*flags, "--additions.refine", 4])
    model = built(name, [*flags, "--additions.refine", 3])
    logits = model(images(96), TOKENS, PARENTS, IMAGE_INDEX, 4).detach().requires_grad_()
    summed_loss(
        logits, torch.zeros(4, 96, 96), Recipe(**model.preset("base")["recipe"]), presence=True
    ).backward()
    assert (logits.grad[:, 0] > 0).all()


def test_base_is_the_default_with_data_and_fits_other_encoders(flags, own_data, tmp_path, trained):
    config = parse_config(["--data", own_data])
    assert (config.run.preset, config.model.additions.similarity, config.model.backbone.frozen) == (
        "base",
        True,
        True,
    )
    assert parse_config(["--data", own_data, *flags]).model.additions.similarity
    for text in (save_encoder(tmp_path, "bert"), "gru"):
        other = parse_config(["--data", own_data, "--text.encoder", text, "--backbone.name", "resnet18"])
        assert not other.model.additions.similarity
        model = build_model(other.model, 100).eval()
        assert model(images(448), TOKENS, PARENTS, IMAGE_INDEX).shape == (4, 1, 448, 448)
        with pytest.raises(InputError, match="needs SigLIP"):
            asked = parse_config(
                ["--data", own_data, "--text.encoder", text, "--additions.similarity", "true", *flags[:2]]
            )
            build_model(asked.model, 100)
    tuned = parse_config(["--data", own_data, "--init", trained["lscm"]])
    assert tuned.run.preset == "small" and not tuned.model.additions.is_used
    with pytest.raises(InputError, match="--preset small"):
        parse_config(["--data", own_data, "--text.vectors", "glove"])


@pytest.mark.parametrize("name", ["vlt", "lscm"])
def test_a_run_resumes_exactly_and_predict_gives_the_scored_masks(flags, own_data, tmp_path, name, request):
    if name == "lscm":
        request.getfixturevalue("tree_parser")
    run = ["--model", name, "--data", own_data, *flags, "--recipe.epochs", 0, "--recipe.min_steps", 12]
    run += ["--recipe.batch_size", 4, "--recipe.validations", 1, "--precision", "float32"]
    train(*run, "--out", tmp_path / "whole", "--feature_cache_gb", 0)
    train(*run, "--out", tmp_path / "parts", "--max_steps", 5)
    train("--resume", "--out", tmp_path / "parts", "--max_steps", 12)
    train(*run, "--out", tmp_path / "cached")
    whole, parts, cached = (
        load_checkpoint(tmp_path / n / "last.safetensors").model for n in ("whole", "parts", "cached")
    )
    torch.testing.assert_close(parts.state_dict(), cached.state_dict(), rtol=0, atol=0)
    heads = [torch.cat([p.flatten() for p in m.parameters() if p.requires_grad]) for m in (whole, cached)]
    assert (heads[0] - heads[1]).norm() < 0.01 * heads[0].norm()

    described = read_description(tmp_path / "cached")
    assert described["format"] == 2 and all(origin["digest"] for origin in described["encoders"].values())
    assert len(described["encoders"]) == 3
    segmenter, samples = (
        refseg_fast.load(tmp_path / "cached", "cpu"),
        refseg_fast.open_dataset(own_data, split="val"),
    )
    scored = refseg_fast.score(segmenter, samples)["mean_iou"]
    assert scored == pytest.approx(described["state"]["scores"]["mean_iou"], abs=1e-3)
    by_masks = refseg_fast.score(lambda image, texts: segmenter.predict(image, texts).masks, samples)
    assert by_masks["mean_iou"] == pytest.approx(scored, abs=1e-3)
    assert segmenter.predict(samples[0].image, "red").scores is None
