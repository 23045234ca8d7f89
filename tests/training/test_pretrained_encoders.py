import shutil
import types

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import timm
import torch

import refseg_fast
from refseg_fast.checkpoints import load_checkpoint, read_description, save_checkpoint
from refseg_fast.encoders.pretrained_text import piece_vocabulary
from refseg_fast.errors import InputError
from refseg_fast.inference.explain import draw_explanation
from refseg_fast.inference.segmenter import PhraseWarning
from refseg_fast.reference import twin
from tests.launch import parse_config, train
from tests.pretrained import library_model, save_encoder, save_timm, saved_model

PICTURE = np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype=np.uint8)
PHRASES = ["red circle on the left", "triangle"]
FINE_TUNED = ("--backbone.frozen", "false", "--text.frozen", "false")


def stored(path, name="last.safetensors"):
    return safetensors.torch.load((path / name).read_bytes())


def has_encoders(path):
    return [
        any(key.startswith(f"model.{part}.network") for key in stored(path)) for part in ("backbone", "text")
    ]


def logits(path):
    return refseg_fast.load(path, "cpu").predict(PICTURE, PHRASES).coarse


def flags(data, image, text, *more):
    short = ("--recipe.min_steps", 4, "--recipe.batch_size", 4, "--recipe.validations", 1, "--image_size", 64)
    named = ("--backbone.name", image, "--text.encoder", text)
    return ("--data", data, "--preset", "small", *named, "--epochs", 1, *short, *more)


@pytest.fixture
def encoders(tmp_path):
    return save_encoder(tmp_path / "my dino", "dinov2"), save_encoder(tmp_path / "siglip", "siglip")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Makes a family's model the newest commit of `owner/NAME`, in a cache with no hub behind it."""

    def unreachable(repository, name, revision):
        raise ConnectionError

    def publish(family, seed, **options):
        repository, commit = tmp_path / "hub" / f"models--owner--{family}", f"{seed:040}"
        save_encoder(repository / "snapshots" / commit, family, seed, **options)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)
        return repository / "snapshots" / commit

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    return publish


@pytest.mark.parametrize(("model", "image", "text"), [("vlt", "clip", "clip"), ("lscm", "swin", "bert")])
def test_the_models_equal_their_references(tmp_path, model, image, text):
    folders = (save_encoder(tmp_path / family, family) for family in (image, text))
    checkpoint = saved_model(tmp_path, *folders, model)
    inputs = (torch.rand(1, 3, 64, 64).double() * 255, *checkpoint.tokenizer(PHRASES).on_images([0, 0]))
    fast = checkpoint.model.double()
    torch.testing.assert_close(fast(*inputs), twin(fast)(*inputs))


def test_a_hub_encoder_opens_offline_at_the_commit_that_was_trained_with(tmp_path, hub, monkeypatch):
    first = hub("siglip", 0)
    saved_model(tmp_path / "run", "owner/siglip", "owner/siglip")
    expected = logits(tmp_path / "run")
    hub("siglip", 1)
    assert torch.equal(logits(tmp_path / "run"), expected)

    first.rename(tmp_path / "copy")
    with pytest.raises(InputError, match=r"could not download.*owner/siglip holds other weights"):
        logits(tmp_path / "run")
    monkeypatch.setenv("REFSEG_FAST_ENCODERS", str(tmp_path / "copy"))
    assert torch.equal(logits(tmp_path / "run"), expected)


def test_a_mirror_may_lack_optional_files_and_shards_open_offline(tmp_path, hub, monkeypatch):
    def not_found(repository, name, revision):
        cause = OSError()
        cause.response = types.SimpleNamespace(status_code=404)
        raise huggingface_hub.errors.LocalEntryNotFoundError("no") from cause

    (hub("siglip", 0, max_shard_size="20KB") / "tokenizer_config.json").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(huggingface_hub, "hf_hub_download", not_found)
        saved_model(tmp_path / "run", "owner/siglip", "owner/siglip")
        with pytest.raises(InputError, match=r"could not download config\.json of owner/other"):
            piece_vocabulary("owner/other")
    assert logits(tmp_path / "run").isfinite().all()


def test_a_transformer_by_its_name_in_timm_comes_from_the_hub(tmp_path, hub):
    hub("bert", 0)
    name, repository = "test_vit.r160_in1k", tmp_path / "hub/models--timm--test_vit.r160_in1k"
    original = timm.create_model(name)
    timm.models._hub.save_for_hf(original, repository / "snapshots" / ("0" * 40), safe_serialization=True)
    shutil.copytree(tmp_path / "hub/models--owner--bert/refs", repository / "refs")
    saved_model(tmp_path / "run", name, "owner/bert")
    assert not any(".network." in key for key in stored(tmp_path / "run", "model.safetensors"))
    loaded = load_checkpoint(tmp_path / "run").model.backbone.network.model
    assert torch.equal(loaded.blocks[-1].mlp.fc1.weight, original.blocks[-1].mlp.fc1.weight)


def test_a_folder_is_named_and_found_again(tmp_path, encoders, own_data, monkeypatch):
    run, (image, text) = tmp_path / "run", encoders
    monkeypatch.chdir(tmp_path.parent)
    train(*flags(own_data, f"{tmp_path.name}/my dino", text, "--out", run))
    monkeypatch.chdir(run)
    assert has_encoders(run) == [False, False]
    for name in ("model.safetensors", "last.safetensors"):
        assert tmp_path.name.encode() not in (run / name).read_bytes()
    assert read_description(run)["format"] == 2
    expected = logits(run)

    shutil.move(image, tmp_path / "moved")
    with pytest.raises(InputError, match=r"image encoder .* folder:my dino .*set REFSEG_FAST_ENCODERS"):
        logits(run)
    (run / "encoder_folders.txt").write_bytes(f"\ufeff../moved \r\n\r\n{text}".encode())
    assert torch.equal(logits(run), expected)
    save_encoder(tmp_path / "moved", "dinov2", seed=1)
    with pytest.raises(InputError, match="moved holds other weights"):
        logits(run)
    monkeypatch.setenv(
        "REFSEG_FAST_ENCODERS", save_encoder(tmp_path / "again", "dinov2", max_shard_size="20KB")
    )
    assert torch.equal(logits(run), expected)

    train("--init", run, "--data", own_data, "--max_steps", 1, "--out", tmp_path / "next")
    monkeypatch.delenv("REFSEG_FAST_ENCODERS")
    assert has_encoders(tmp_path / "next") == [False, False]
    assert logits(tmp_path / "next").isfinite().all()
    with pytest.raises(InputError, match="another text encoder"):
        train(
            "--init",
            tmp_path / "next",
            "--data",
            own_data,
            "--text.encoder",
            "gru",
            "--out",
            tmp_path / "other",
        )


@pytest.mark.parametrize("name", ["vit_small_patch14_dinov2", "swin_tiny_patch4_window7_224", "resnet10t"])
def test_timm_folders_are_named_and_a_changed_encoder_is_stored(tmp_path, name):
    text = save_encoder(tmp_path / "bert", "bert")
    checkpoint, run = (
        saved_model(tmp_path / "run", save_timm(tmp_path / "timm", name), text),
        tmp_path / "run",
    )
    (run / "encoder_folders.txt").write_text("../timm\n../bert")
    assert not any(".network." in key for key in stored(run, "model.safetensors"))
    torch.testing.assert_close(load_checkpoint(run).model.state_dict(), checkpoint.model.state_dict())

    next(checkpoint.model.backbone.network.parameters()).data.neg_()
    save_checkpoint(run / "model.safetensors", checkpoint)
    shutil.rmtree(tmp_path / "timm")
    torch.testing.assert_close(load_checkpoint(run).model.state_dict(), checkpoint.model.state_dict())


@pytest.mark.parametrize("more", [(), FINE_TUNED], ids=["frozen", "fine-tuned"])
def test_a_run_resumes_exactly(tmp_path, encoders, own_data, more, capsys):
    common = flags(own_data, *encoders, *more, "--epochs", 2)
    train(*common, "--out", tmp_path / "whole")
    assert ("of backbone features" in capsys.readouterr().err) == (not more)
    train(*common, "--out", tmp_path / "parts", "--max_steps", 1)
    train("--resume", "--out", tmp_path / "parts", "--max_steps", 100)
    torch.testing.assert_close(stored(tmp_path / "parts"), stored(tmp_path / "whole"), rtol=0, atol=0)


def test_fine_tuned_encoders_move_slowly_and_are_stored_whole(tmp_path, encoders, own_data, tree_parser):
    run = tmp_path / "run"
    train(*flags(own_data, *encoders, *FINE_TUNED, "--model", "lscm", "--max_steps", 1, "--out", run))
    for folder in encoders:
        shutil.rmtree(folder)
    model = load_checkpoint(run).model
    pairs = [
        (model.backbone.network.model.layernorm, library_model("dinov2").layernorm),
        (model.text.network.head, library_model("siglip").text_model.head),
    ]
    for tuned, original in pairs:
        # Adam's first step is as long as its rate.
        assert float((tuned.bias - original.bias).abs().max().detach()) == pytest.approx(2e-5, rel=0.05)

    frozen = ("--backbone.frozen", "true", "--text.frozen", "true")
    train("--init", run, "--data", own_data, *frozen, "--max_steps", 1, "--out", tmp_path / "next")
    again = load_checkpoint(tmp_path / "next").model
    assert torch.equal(again.text.network.head.bias, model.text.network.head.bias)
    segmenter = refseg_fast.load(run, "cpu")
    draw_explanation(tmp_path / "why.png", segmenter, PICTURE, segmenter.read("triangle on the left")[0])


def test_cuts_are_counted_in_pieces(tmp_path, encoders, own_data, capsys):
    train(*flags(own_data, *encoders, "--text.max_words", 3, "--max_steps", 1, "--out", tmp_path / "run"))
    assert "expressions cut to 3 pieces" in capsys.readouterr().err
    segmenter = refseg_fast.load(tmp_path / "run", "cpu")
    assert [phrase.cut_words for phrase in segmenter.read(["red circle!", "red triangle"])] == [
        [],
        ["triangle"],
    ]
    with pytest.warns(PhraseWarning, match="is cut"):
        segmenter.predict(PICTURE, "red triangle")


def test_settings_that_would_do_nothing_are_refused():
    for flag in (("--text.vectors", "glove"), ("--recipe.encoder_rate", 0.1)):
        with pytest.raises(InputError, match="does nothing"):
            parse_config(["--text.encoder", "owner/name", *flag])


@pytest.mark.parametrize("preset", ["tiny", "small"])
def test_encoders_are_pretrained_and_frozen_by_default(preset):
    model = parse_config(["--preset", preset, "--backbone.name", "a/b", "--text.encoder", "a/b"]).model
    assert (model.backbone.weights, model.backbone.frozen, model.text.frozen) == ("pretrained", True, True)


def test_other_checkpoints_stay_in_format_1(trained):
    description = read_description(trained["lscm"])
    assert description["format"] == 1
    assert not description.keys() & {"encoders", "pieces"}
