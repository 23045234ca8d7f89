"""The image encoder: a timm model's last feature maps, or a small network that needs no download."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from refseg_fast.errors import InputError
from refseg_fast.models.config import BackboneConfig
from refseg_fast.models.folding import FoldedCopy
from refseg_fast.nn.conv_block import ConvBlock


class TinyNetwork(nn.Module):
    CHANNELS = (16, 32, 48, 64)
    STRIDES = (2, 4, 8, 16)

    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(ConvBlock(before, after, stride=2), ConvBlock(after, after))
            for before, after in zip((3, *self.CHANNELS), self.CHANNELS, strict=False)
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        levels = [images]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        return levels[1:]


class Backbone(nn.Module):
    """From RGB images, 0 to 255, to the last `levels` feature maps, shallowest first and channels last."""

    mean: Tensor
    std: Tensor

    def __init__(self, config: BackboneConfig, levels: int, *, pretrained: bool) -> None:
        super().__init__()
        self.frozen, self.levels = config.frozen, levels
        weights = config.weights if pretrained else "random"
        self.network: Any
        if config.name == "tiny":
            if weights != "random":
                raise InputError(
                    'the "tiny" backbone has no pretrained weights: pass --backbone.weights random'
                )
            self.network, statistics = TinyNetwork(), {"mean": (0.5,) * 3, "std": (0.25,) * 3}
            channels, strides = TinyNetwork.CHANNELS, TinyNetwork.STRIDES
        else:
            self.network = _timm_network(config, weights)
            statistics = self.network.pretrained_cfg
            channels, strides = self.network.feature_info.channels(), self.network.feature_info.reduction()
        if len(channels) < levels:
            raise InputError(
                f"backbone {config.name} has {len(channels)} levels of features, and {levels} are needed"
            )
        self.channels, self.strides = list(channels[-levels:]), list(strides[-levels:])
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(statistics[name]).view(3, 1, 1) * 255)
        self.network.requires_grad_(not self.frozen)
        self.dropout = nn.Dropout2d(config.dropout)
        self._folded = FoldedCopy()
        self.train()

    def train(self, mode: bool = True) -> "Backbone":
        super().train(mode)
        self.network.train(mode and not self.frozen)
        return self

    def features_by(self, network: nn.Module, images: Tensor) -> list[Tensor]:
        normalized = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        return [self.dropout(level) for level in network(normalized)[-self.levels :]]

    def forward(self, images: Tensor) -> list[Tensor]:
        folds = self.frozen and not torch.compiler.is_compiling() and not images.is_meta
        network = self._folded.of(self.network) if folds else self.network
        return self.features_by(network, images)


def _timm_network(config: BackboneConfig, weights: str) -> nn.Module:
    import timm

    if not timm.is_model(config.name):
        raise InputError(f"timm has no model {config.name!r}: see timm.list_models()")
    options: dict[str, Any] = {} if config.output_stride is None else {"output_stride": config.output_stride}
    try:
        network: Any = timm.create_model(config.name, features_only=True, **options)
    except (TypeError, AssertionError, RuntimeError) as error:
        remedy = "pass --backbone.output_stride null, or " if options else ""
        raise InputError(
            f"{config.name} cannot serve as the backbone ({error}): {remedy}choose another"
        ) from error
    if getattr(network, "output_fmt", "NCHW") == "NHWC" or network.pretrained_cfg.get("fixed_input_size"):
        raise InputError(f"{config.name} has a fixed input size or NHWC features: choose a convolutional one")
    if weights == "pretrained":
        try:
            return timm.create_model(config.name, features_only=True, pretrained=True, **options)
        except Exception as error:
            raise InputError(
                f"could not download the weights of {config.name} ({type(error).__name__}): "
                "pass a file as --backbone.weights, or train without them by --backbone.weights random"
            ) from error
    if weights != "random":
        # The whole model checks the file; the feature extractor renames and drops layers.
        whole = timm.create_model(config.name, **options)
        _load_file(whole, Path(weights), config.name)
        overlay = {"state_dict": whole.state_dict()}
        return timm.create_model(
            config.name, features_only=True, pretrained=True, pretrained_cfg_overlay=overlay, **options
        )
    return network


def misfit_weights(found: dict[str, Tensor], wanted: dict[str, Tensor]) -> list[str]:
    """The names that are missing or extra, or else those of another shape."""
    return sorted(found.keys() ^ wanted.keys()) or [
        key for key in wanted if found[key].shape != wanted[key].shape
    ]


def _load_file(model: Any, path: Path, name: str) -> None:
    """Every weight of the feature layers must be in the file, and nothing else but a classifier."""
    import timm.models

    if not path.is_file():
        raise InputError(f'no weights file {path}: backbone.weights is "pretrained", "random" or a file')
    try:
        found = timm.models.load_state_dict(str(path), weights_only=True)
    except Exception as error:
        raise InputError(f"{path} is not a file of plain weights (.safetensors or a state dict)") from error
    classifier = model.pretrained_cfg["classifier"]
    found, wanted = (
        {
            key: value
            for key, value in state.items()
            if not key.startswith(classifier) and "num_batches" not in key
        }
        for state in (found, model.state_dict())
    )
    if misfits := misfit_weights(found, wanted):
        raise InputError(
            f"{path} does not fit {name}: {len(misfits)} weights are missing, extra or of another shape, "
            f"such as {misfits[0]}. Name the right model with --backbone.name"
        )
    model.load_state_dict(found, strict=False)
