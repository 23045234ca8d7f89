import collections
import functools
import json
import pickle

import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
import transformers

from refseg_fast import ops
from refseg_fast.encoders import Backbone, BackboneConfig
from refseg_fast.encoders.fixed import is_fixed
from refseg_fast.errors import InputError
from refseg_fast.reference import twin
from tests.pretrained import (
    MEAN,
    STD,
    TIMM_MODELS,
    downloaded,
    edit_json,
    library_model,
    save_encoder,
    save_timm,
)

IMAGES = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0)) * 255


def opened(name, levels=3, image_size=64, **settings):
    return Backbone(
        BackboneConfig(name=str(name), **settings), levels, pretrained=True, image_size=image_size
    )


def normalized(side=64, mean=MEAN, std=STD):
    images = F.interpolate(IMAGES / 255, side, mode="bilinear")
    return (images - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)


def assert_levels(backbone, expected):
    torch.testing.assert_close(list(backbone(IMAGES).levels), list(expected), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(twin(backbone)(IMAGES), list(expected), rtol=1e-4, atol=1e-4)
    assert backbone.channels == [level.shape[1] for level in expected]
    assert is_fixed(backbone.network)


@pytest.mark.parametrize(
    ("family", "part", "norm", "side", "grid", "skipped"),
    [
        ("vit", "vit", "layernorm", 64, 8, 1),
        ("dinov2", "", "layernorm", 70, 5, 1),
        ("registers", "", "layernorm", 64, 8, 5),
        ("siglip", "vision_model", "post_layernorm", 64, 8, 0),
        ("clip", "vision_model", "post_layernorm", 64, 8, 1),
    ],
)
def test_a_vit_gives_its_librarys_patches(tmp_path, family, part, norm, side, grid, skipped):
    model = library_model(family).get_submodule(part)
    options = {"interpolate_pos_encoding": True} if part else {}
    result = model(normalized(side), output_hidden_states=True, **options)
    states = [getattr(model, norm)(result.hidden_states[layer]) for layer in (2, 3, 4)]
    if family != "clip":
        states[-1] = result.last_hidden_state
    expected = [tokens[:, skipped:].mT.unflatten(2, (grid, grid)) for tokens in states]
    folder = save_encoder(tmp_path, family)
    assert_levels(opened(folder), expected)
    assert_levels(pickle.loads(pickle.dumps(opened(folder, 2, layers=[2, 4]))), expected[::2])


@pytest.mark.parametrize("family", ["swin", "resnet", "convnext"])
def test_a_model_in_stages_gives_its_librarys_maps(tmp_path, family):
    backbone = opened(save_encoder(tmp_path, family))
    if family == "swin":
        stages = transformers.SwinBackbone.from_pretrained(tmp_path, out_indices=[2, 3, 4])
        expected = stages(normalized()).feature_maps
    else:
        expected = library_model(family)(normalized(), output_hidden_states=True).hidden_states[-3:]
    assert_levels(backbone, expected)
    assert backbone.strides == [8, 16, 32]


def test_swin_gets_a_side_that_holds_its_windows(tmp_path):
    backbone = opened(save_encoder(tmp_path, "swin"), image_size=32)
    assert backbone(IMAGES[..., :32, :32]).levels[-1].shape[2:] == (2, 2)
    assert backbone.strides == [4, 8, 16]


@pytest.mark.parametrize("name", TIMM_MODELS)
def test_a_timm_folder_gives_timms_maps(tmp_path, name):
    backbone, side = opened(save_timm(tmp_path, name)), 70 if "14" in name else 64
    options = {} if "resnet" in name else {"img_size": side}
    # The oldest timm that we support reads a folder's weights only in torch's own format.
    file = tmp_path / "model.safetensors"
    torch.save(safetensors.torch.load(file.read_bytes()), tmp_path / "pytorch_model.bin")
    file.unlink()
    model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, **options).eval()
    options = {"norm": "vit" in name, "intermediates_only": True}
    assert_levels(backbone, model.forward_intermediates(normalized(side), 3, **options))


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "resnet10t"])
def test_a_timm_folder_must_have_every_weight(tmp_path, name):
    file = save_timm(tmp_path, name) / "model.safetensors"
    weights = safetensors.torch.load(file.read_bytes())
    del weights["cls_token" if "vit" in name else "bn1.bias"]
    safetensors.torch.save_file(weights, file)
    with pytest.raises(InputError, match="Missing key"):
        opened(tmp_path)


def test_a_timm_vit_takes_a_file_of_another_size(tmp_path):
    file = tmp_path / "weights.safetensors"
    safetensors.torch.save_file(timm.create_model("test_vit").state_dict(), file)
    model = timm.create_model("test_vit", pretrained=True, pretrained_cfg_overlay={"file": file}, img_size=64)
    colours = {key: model.pretrained_cfg[key] for key in ("mean", "std")}
    expected = model.eval().forward_features(normalized(**colours))[:, 1:].mT.unflatten(2, (4, 4))
    assert_levels(opened("test_vit", 1, weights=str(file)), [expected])


def test_a_vit_runs_our_kernels_and_its_hooks(monkeypatch):
    backbone, calls = opened("vit_tiny_patch16_224", weights="random", layers=[1, 2, 3], frozen=False), []

    def recording(operator, *inputs, **options):
        calls.append((operator.__name__, ops.backend_for(operator, *inputs, **options)))
        return operator(*inputs, **options)

    for operator in (ops.convolve, ops.attend):
        monkeypatch.setattr(ops, operator.__name__, functools.partial(recording, operator))
    first = backbone.network.model.blocks[0]
    first.mlp.fc2.register_forward_hook(lambda _, __, result: result * 5)
    with ops.use_backend("cpu"):
        found, expected = backbone(IMAGES).levels[-1], twin(backbone)(IMAGES)[-1]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    grads = [torch.autograd.grad(level[:, 0].sum(), first.attn.qkv.weight) for level in (found, expected)]
    torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-3)
    assert collections.Counter(calls) == {("convolve", "cpu"): 9, ("attend", "cpu"): 3}


def test_shards_and_half_precision_open(tmp_path):
    expected = opened(save_encoder(tmp_path / "whole", "vit"))(IMAGES)
    save_encoder(tmp_path / "shards", "vit", max_shard_size="20KB")
    edit_json(tmp_path / "shards/config.json", dtype="bfloat16")
    assert len(list(tmp_path.glob("shards/*.safetensors"))) > 1
    torch.testing.assert_close(opened(tmp_path / "shards")(IMAGES), expected)


def test_colours_follow_the_processor(tmp_path):
    folder, file = save_encoder(tmp_path, "vit"), tmp_path / "preprocessor_config.json"
    edit_json(file, do_normalize=False, do_rescale=False)
    assert (opened(folder).mean.max(), opened(folder).std.max()) == (0, 1)
    file.unlink()
    with pytest.raises(InputError, match="does not say how its colours"):
        opened(folder)
    torch.testing.assert_close(opened(folder, mean=STD, std=MEAN).mean.flatten(), torch.tensor(STD) * 255)
    processor = {"image_processor": {"image_mean": 0.2, "image_std": 0.4}}
    (tmp_path / "processor_config.json").write_text(json.dumps(processor))
    assert opened(folder).std.flatten().tolist() == [102] * 3


def test_a_folders_code_never_runs(tmp_path):
    folder, config = save_encoder(tmp_path, "vit"), tmp_path / "config.json"
    (tmp_path / "own.py").write_text("raise SystemExit")
    edit_json(config, auto_map={"AutoModel": "own.Model"}, _attn_implementation_internal="none")
    assert opened(folder).network.model.config._attn_implementation == "sdpa"
    edit_json(config, model_type="own")
    with pytest.raises(InputError, match="own code is never run"):
        opened(folder)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "pickled weights are not read"),
        (lambda f: (f / "model.safetensors").write_bytes(b"\0" * 9), "cut short"),
        (lambda f: (f / "config.json").write_text("{"), "is damaged"),
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: edit_json(f / "config.json", num_hidden_layers=5), "missing or of another shape"),
        (lambda f: edit_json(f / "config.json", intermediate_size=8), "missing or of another shape"),
        (lambda f: save_encoder(f, "bert"), "no plain image encoder"),
        (lambda f: save_encoder(f, "mae"), "no feature maps that can be read"),
    ],
)
def test_a_folder_that_cannot_serve_is_refused(tmp_path, spoil, message):
    folder = save_encoder(tmp_path, "vit")
    spoil(tmp_path)
    with pytest.raises(InputError, match=message):
        opened(folder)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("vit", {"layers": [1, 2, 5]}, "has 4 layers"),
        ("vit", {"layers": [4]}, "takes 3 levels"),
        ("vit", {"layers": [2, 1, 3]}, "rising numbers"),
        ("vit", {"output_stride": 8}, "cannot be dilated"),
        ("vit", {"weights": "file.pth"}, "brings its own weights"),
        ("resnet", {"layers": [1, 2, 3]}, "has stages"),
    ],
)
def test_settings_that_do_not_suit_it_are_refused(tmp_path, family, settings, message):
    with pytest.raises(InputError, match=message):
        opened(save_encoder(tmp_path, family), **settings)


def test_the_real_dinov2():
    name = "facebook/dinov2-small"
    backbone = downloaded(lambda: opened(name, 1))
    pixels = normalized(70, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    tokens = transformers.Dinov2Model.from_pretrained(name, local_files_only=True)(pixels).last_hidden_state
    found = backbone(IMAGES).levels[0].flatten(2).mT
    torch.testing.assert_close(found, tokens[:, 1:], rtol=1e-3, atol=1e-3)
