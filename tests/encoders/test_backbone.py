import pytest
import safetensors.torch
import timm
import torch

from refseg_fast.encoders import Backbone, BackboneConfig
from refseg_fast.encoders.folding import FoldedCopy
from refseg_fast.errors import InputError
from refseg_fast.models import build_model, model_preset
from refseg_fast.reference import twin

IMAGES = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0)) * 255


def with_statistics(network):
    for norm in network.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.running_mean.normal_(0, 0.2)
            norm.weight.data.uniform_(0.5, 1)
    return network


def has_norms(network):
    return any(isinstance(module, torch.nn.BatchNorm2d) for module in network.modules())


@pytest.mark.parametrize("name", ["resnet18", "darknet17"])
def test_frozen_norms_are_folded_and_follow_new_weights(name):
    backbone = Backbone(BackboneConfig(name=name), 3, pretrained=False)
    for _ in range(2):
        backbone.load_state_dict(
            with_statistics(Backbone(BackboneConfig(name=name), 3, pretrained=False)).state_dict()
        )
        torch.testing.assert_close(
            list(backbone(IMAGES).levels), twin(backbone)(IMAGES), rtol=1e-4, atol=1e-4
        )
        assert not has_norms(backbone._folded.of(backbone.network))


def test_a_norm_that_does_not_follow_its_neighbour_is_not_folded():
    class NormFirst(torch.nn.Sequential):
        def forward(self, images):
            return [self[0](self[1](images))]

    network = (
        with_statistics(NormFirst(torch.nn.Conv2d(3, 3, 1), torch.nn.BatchNorm2d(3)))
        .eval()
        .requires_grad_(False)
    )
    assert FoldedCopy().of(network) is network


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
    with pytest.raises(InputError, match=r"does not fit resnet18: 1 weights .* such as .*conv1\.weight"):
        Backbone(BackboneConfig(name="resnet18", weights=str(tmp_path / "weights.pth")), 3, pretrained=True)


def test_a_failed_download_is_an_error(monkeypatch):
    def offline(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(timm.models._builder, "load_pretrained", offline)
    with pytest.raises(InputError, match=r"could not download .* --backbone\.weights random"):
        Backbone(BackboneConfig(name="resnet18"), 3, pretrained=True)


def test_vgg16_serves_lscm():
    config = model_preset("lscm", "small")
    config.image_size, config.backbone = 64, BackboneConfig(name="vgg16", output_stride=8)
    with pytest.raises(InputError, match="output_stride null"), torch.device("meta"):
        build_model(config, 5)
    config.backbone.output_stride = None
    model, words = build_model(config, 5), torch.tensor([[2, 3]])
    model(IMAGES, words, words, torch.tensor([0])).sum().backward()
    assert all(level.vision.weight.grad.any() for level in model.levels)
