import functools
import subprocess
import sys

import pytest
import safetensors.torch
import timm
import torch

from refseg_fast import ops
from refseg_fast.checkpoints import Checkpoint, load_checkpoint, save_checkpoint
from refseg_fast.encoders import Backbone, BackboneConfig
from refseg_fast.encoders.frozen import run_frozen
from refseg_fast.errors import InputError
from refseg_fast.models import build_model, model_preset
from refseg_fast.reference import twin
from refseg_fast.text.tokenizer import Tokenizer
from refseg_fast.text.vocabulary import WordVocabulary
from refseg_fast.training import train

IMAGES = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0)) * 255


def with_statistics(network):
    for norm in network.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.running_mean.normal_(0, 0.2)
            norm.weight.data.uniform_(0.5, 1)
    return network


@pytest.fixture
def fused_calls(monkeypatch):
    """For each call of the fused norm, whether it took a shortcut."""
    calls = []

    def recording(operator, *inputs, **options):
        assert ops.backend_for(operator, *inputs) == "cpu"
        calls.append(inputs[-1] is not None)
        return operator(*inputs, **options)

    for operator in (ops.frozen_norm, ops.frozen_convolve):
        monkeypatch.setattr(ops, operator.__name__, functools.partial(recording, operator))
    with ops.use_backend("cpu"):
        yield calls


@pytest.mark.parametrize(
    ("name", "norms", "shortcuts"),
    [("resnet18", 20, 8), ("darknet17", 16, 5), ("mobilenetv3_small_050", None, None), ("tiny", 8, 0)],
)
def test_frozen_norms_are_fused_and_follow_new_weights(name, norms, shortcuts, fused_calls):
    backbone = Backbone(BackboneConfig(name=name), 3, pretrained=False)
    for _ in range(2):
        fused_calls.clear()
        found = list(with_statistics(backbone)(IMAGES).levels)
        torch.testing.assert_close(found, twin(backbone)(IMAGES), rtol=1e-4, atol=1e-4)
        assert (len(fused_calls), sum(fused_calls)) == (norms, shortcuts) if norms else fused_calls


class Tangled(torch.nn.Module):
    def __init__(self, steps, after_conv):
        super().__init__()
        self.norm, self.relu, self.steps = torch.nn.BatchNorm2d(3), torch.nn.ReLU(inplace=True), steps
        if after_conv:
            self.norm = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 3, padding=1, bias=False), self.norm)

    def forward(self, images):
        return self.steps(self.norm, self.relu, images * 1)


@pytest.mark.parametrize(
    "steps",
    [
        pytest.param(lambda norm, relu, x: [(y := norm(x)) * 2, relu(y)], id="read before its activation"),
        pytest.param(lambda norm, relu, x: [relu(norm(x) + relu(x))], id="input changed in place"),
        pytest.param(lambda norm, relu, x: [(y := norm(x)) + y], id="added to itself"),
        pytest.param(
            lambda norm, relu, x: [relu(norm(x * 2) + x.mean((2, 3), True))], id="broadcast shortcut"
        ),
        pytest.param(
            lambda norm, relu, x: [norm(x) * next(norm.parameters()).mean()], id="weight outside its layer"
        ),
        pytest.param(lambda norm, relu, x: [norm(x) if x.mean() > 0 else relu(x)], id="cannot be traced"),
    ],
)
@pytest.mark.parametrize("after_conv", [False, True])
def test_fusing_changes_no_result(steps, after_conv):
    network = with_statistics(Tangled(steps, after_conv)).eval().requires_grad_(False)
    images = (IMAGES / 100 - 1).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(run_frozen(network, images), network(images))


@pytest.mark.parametrize(
    ("name", "key"), [("resnet18", "conv1.weight"), ("darknet17", "stem.conv1.conv.weight")]
)
def test_weights_from_a_file(tmp_path, name, key):
    weights = timm.create_model(name, num_classes=7).state_dict()
    safetensors.torch.save_file(weights, tmp_path / "weights.safetensors")
    backbone = Backbone(
        BackboneConfig(name=name, weights=str(tmp_path / "weights.safetensors")), 3, pretrained=True
    )
    assert torch.equal(next(backbone.network.parameters()), weights[key])


@pytest.mark.parametrize(
    "spoil", [lambda w: w.pop("layer2.0.conv1.weight"), lambda w: w.update({"conv1.weight": torch.ones(1)})]
)
def test_weights_that_do_not_fit_are_an_error(tmp_path, spoil):
    weights = timm.create_model("resnet18").state_dict()
    spoil(weights)
    torch.save(weights, tmp_path / "weights.pth")
    with pytest.raises(InputError, match=r"does not fit resnet18: 1 weight is .* such as .*conv1\.weight"):
        Backbone(BackboneConfig(name="resnet18", weights=str(tmp_path / "weights.pth")), 3, pretrained=True)


def test_a_failed_download_is_an_error(monkeypatch):
    def offline(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(timm.models._builder, "load_pretrained", offline)
    with pytest.raises(InputError, match=r"could not download .* --backbone\.weights random"):
        Backbone(BackboneConfig(name="resnet18"), 3, pretrained=True)


def test_the_weights_own_colours_are_stored_with_the_model(tmp_path):
    config = model_preset("vlt", "tiny")
    config.backbone = BackboneConfig(
        name="tiny", weights="random", channel_order="bgr", mean=[0.2, 0.4, 0.6], std=[1 / 255] * 3
    )
    tokenizer = Tokenizer("rules", WordVocabulary([]), 20)
    save_checkpoint(tmp_path / "model.safetensors", Checkpoint(build_model(config, 2), tokenizer))
    backbone = load_checkpoint(tmp_path).model.backbone
    expected = backbone.network(IMAGES.flip(1) - torch.tensor([51, 102, 153]).view(3, 1, 1))[-1]
    torch.testing.assert_close(backbone(IMAGES).levels[-1], expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(twin(backbone)(IMAGES)[-1], expected, rtol=1e-4, atol=1e-4)

    with pytest.raises(InputError, match="with --init, leave out --backbone"):
        train(init=tmp_path, out=tmp_path / "run", backbone={"channel_order": "rgb"})


@pytest.mark.parametrize("setting", [{"mean": [104, 117, 123]}, {"mean": [0.5]}, {"std": [1, 0, 1]}])
def test_statistics_in_other_units_are_refused(setting):
    with pytest.raises(InputError, match=r"backbone\.(mean|std) must be three numbers"):
        BackboneConfig(**setting)


@pytest.mark.parametrize("name", ["vlt", "lscm"])
def test_inception_serves_frozen(name):
    config = model_preset(name, "small")
    config.image_size, config.backbone = 128, BackboneConfig(name="inception_v3")
    words = torch.tensor([[2, 3]])
    logits = build_model(config, 5)(IMAGES.repeat(2, 1, 2, 2), words, words, torch.tensor([0]))
    assert logits.shape[-2:] == (128, 128)
    assert logits.isfinite().all()


TRAIN_REPVGG = """
import timm, torch
from refseg_fast.encoders import Backbone, BackboneConfig

backbone = Backbone(BackboneConfig(name="repvgg_a0", frozen=False), 3, pretrained=False)
backbone.to(memory_format=torch.channels_last)
for side in (64, 128, 96):
    images = torch.rand(4, 3, side, side) * 255
    backbone(images).levels[0].square().mean().backward()
plain = timm.create_model("repvgg_a0", features_only=True)
plain.load_state_dict(backbone.network.state_dict())
expected = plain((images - backbone.mean) / backbone.std)[-3]
torch.testing.assert_close(backbone(images).levels[0], expected, rtol=1e-2, atol=1e-2)
"""


def test_repvgg_trains_without_aborting_its_process():
    assert subprocess.run([sys.executable, "-c", TRAIN_REPVGG], check=False).returncode == 0


def test_vgg16_serves_lscm():
    config = model_preset("lscm", "small")
    config.image_size, config.backbone = 64, BackboneConfig(name="vgg16", output_stride=8)
    with pytest.raises(InputError, match="output_stride null"), torch.device("meta"):
        build_model(config, 5)
    config.backbone.output_stride = None
    model, words = build_model(config, 5), torch.tensor([[2, 3]])
    model(IMAGES, words, words, torch.tensor([0])).sum().backward()
    assert all(level.vision.weight.grad.any() for level in model.levels)
