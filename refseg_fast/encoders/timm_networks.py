"""timm's models as image networks, by their name in timm or as it saved them."""

import contextlib
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from refseg_fast.encoders.network import (
    BackboneConfig,
    ImageNetwork,
    chosen_layers,
    misfit_weights,
    whole_patches,
)
from refseg_fast.encoders.origins import Origin, Weights, is_rebuilding, known_origin, mark, open_encoder
from refseg_fast.encoders.sources import Source
from refseg_fast.encoders.transformers_models import brief
from refseg_fast.errors import InputError
from refseg_fast.terminal import numbered


class SubsamplingConv(nn.Conv2d):
    """A strided 1×1 convolution that skips pixels first.

    With under 16 channels, stored last, torch's own corrupts the heap in its backward on a CPU.
    """

    def forward(self, features: Tensor) -> Tensor:
        kept = features[..., :: self.stride[0], :: self.stride[1]]
        return F.conv2d(kept, self.weight, self.bias, groups=self.groups)


class ChosenLayers(nn.Module):
    """A ViT's layers, counted from 0, each through its final norm."""

    def __init__(self, model: Any, layers: list[int]) -> None:
        super().__init__()
        model.prune_intermediate_layers(layers)
        self.model, self.layers = model, layers

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.model.forward_intermediates(images, self.layers, norm=True, intermediates_only=True)


class ChannelsFirst(nn.Module):
    """For a model whose feature maps are `[I,H,W,C]`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> list[Tensor]:
        return [level.permute(0, 3, 1, 2) for level in self.model(images)]


def timm_network(config: BackboneConfig, levels: int) -> ImageNetwork:
    import timm

    if not timm.is_model(config.name):
        raise InputError(
            f"timm has no model {config.name!r}: see timm.list_models(), or give OWNER/NAME on the hub, "
            "or a folder as ./NAME"
        )
    outline = _outline(config, config.name, {})
    if config.weights == "pretrained" and not _is_transformer(outline):
        try:
            return _image_network(_create(config, config.name, features_only=True, pretrained=True))
        except Exception as error:
            raise InputError(
                f"could not download the weights of {config.name} ({type(error).__name__}): "
                "pass a file as --backbone.weights, or train without them by --backbone.weights random"
            ) from error
    stated = outline.pretrained_cfg
    repository = None if stated.get("hf_hub_filename") else stated.get("hf_hub_id")
    if config.weights == "pretrained" or (repository and known_origin(repository, "image")):
        if not repository:
            raise InputError(
                f"timm has no safetensors weights for {config.name}: pass --backbone.weights FILE"
            )
        return saved_network(config, levels, *open_encoder(repository, "image", describe))
    if config.weights == "random" and not _is_transformer(outline) and not next(outline.parameters()).is_meta:
        return _image_network(outline)
    weights = None
    if config.weights != "random":
        # The whole model checks the file; the feature extractor renames and drops layers.
        whole = _create(config, config.name)
        _load_file(whole, Path(config.weights).expanduser(), config.name)
        weights = whole.state_dict()
    network = _built(config, levels, outline, config.name, {}, weights)
    if _is_transformer(outline) and (weights or known_origin(config.name, "image")):
        mark(network.module, Origin(config.name, "image", {}))
    return network


def describe(source: Source) -> dict[str, Any]:
    saved = source.config()
    stated, arguments = saved["pretrained_cfg"], saved.get("model_args", {})
    arguments |= {key: saved[key] for key in ("num_classes", "global_pool") if key in saved}
    return {"architecture": saved.get("architecture"), "arguments": arguments} | {
        key: stated[key] for key in ("mean", "std") if key in stated
    }


def saved_network(
    config: BackboneConfig, levels: int, origin: Origin, weights: Weights | None
) -> ImageNetwork:
    import timm

    name, arguments = origin.description["architecture"], origin.description["arguments"]
    if name not in timm.list_models():
        raise InputError(f"timm {timm.__version__} has no model {name!r}, as {origin.name} is: upgrade timm")
    # These would name other files to open.
    arguments = {
        key: value for key, value in arguments.items() if not key.startswith(("pretrained", "checkpoint"))
    }
    network = _built(config, levels, _outline(config, name, arguments), name, arguments, weights, check=True)
    mark(network.module, origin)
    return network._replace(
        **{key: origin.description[key] for key in ("mean", "std") if key in origin.description}
    )


def _create(config: BackboneConfig, name: str, **arguments: Any) -> Any:
    import timm

    dilation: dict[str, Any] = {} if config.output_stride is None else {"output_stride": config.output_stride}
    return timm.create_model(name, **arguments | dilation)


def _outline(config: BackboneConfig, name: str, arguments: dict[str, Any]) -> Any:
    """The feature extractor with no weights loaded. A transformer's would take seconds to draw at random."""
    import timm

    stated = timm.get_pretrained_cfg(name.partition(".")[0])
    try:
        with torch.device("meta") if stated and stated.fixed_input_size else contextlib.nullcontext():
            return _create(config, name, **arguments, features_only=True)
    except (TypeError, AssertionError, RuntimeError) as error:
        remedy = "pass --backbone.output_stride null, or " if config.output_stride else ""
        raise InputError(
            f"{config.name} cannot serve as the backbone ({error}): {remedy}choose another"
        ) from error


def _is_transformer(outline: Any) -> bool:
    return getattr(outline, "output_fmt", "NCHW") == "NHWC" or outline.pretrained_cfg.get("fixed_input_size")


def _built(
    config: BackboneConfig,
    levels: int,
    outline: Any,
    name: str,
    arguments: dict[str, Any],
    weights: Weights | None,
    check: bool = False,
) -> ImageNetwork:
    """timm interpolates the positions as it loads them. With `check`, every weight must be there."""

    def create(weights: Weights | None, **options: Any) -> Any:
        if weights is not None:
            overlay = {"state_dict": weights, "custom_load": False}
            # With another number of classes than it expects, timm would let any weight be missing.
            overlay |= {"num_classes": arguments["num_classes"]} if "num_classes" in arguments else {}
            options |= {"pretrained": True, "pretrained_cfg_overlay": overlay}
        return _create(config, name, **arguments | options)

    stated, strides, side = outline.pretrained_cfg, outline.feature_info.reduction(), None
    if stated.get("fixed_input_size"):
        side = whole_patches(config.image_size or stated["input_size"][-1], strides[-1])
        arguments = arguments | {"img_size": side}
    every_layer = outline.feature_info.info
    has_one_grid = len({layer["reduction"] for layer in every_layer}) == 1
    is_vit = has_one_grid and hasattr(getattr(outline, "model", None), "prune_intermediate_layers")
    # 0.1.0 took a ViT of no fixed size as timm gives it.
    layers = chosen_layers(config, levels, len(every_layer)) if is_vit and (check or side) else []
    try:
        if layers:
            module = ChosenLayers(create(weights), [layer - 1 for layer in layers])
            last = every_layer[-1]  # The norm of some, as SAM's, changes the width.
            channels, strides = (
                [last.get("num_chs_norm", last["num_chs"])] * len(layers),
                strides[-1:] * len(layers),
            )
            network = ImageNetwork(module, channels, strides, stated["mean"], stated["std"], side, True)
        else:
            checked = create(weights).state_dict() if weights and check else weights
            network = _image_network(create(checked, features_only=True))._replace(side=side)
        if side and not is_rebuilding():
            with torch.no_grad():
                network.module.eval()(torch.zeros(1, 3, side, side))
    except (TypeError, AssertionError, RuntimeError, ValueError) as error:
        remedy = f"pass --backbone.image_size {stated['input_size'][-1]}, or " if side else ""
        raise InputError(
            f"{config.name} cannot serve as the backbone ({brief(error)}): {remedy}check its weights"
        ) from error
    return network


def _image_network(module: Any) -> ImageNetwork:
    for layer in module.modules():
        is_pointwise = type(layer) is nn.Conv2d and (layer.kernel_size, layer.padding) == ((1, 1), (0, 0))
        if is_pointwise and layer.stride != (1, 1) and layer.in_channels < 16:
            layer.__class__ = SubsamplingConv
    levels, statistics = module.feature_info, module.pretrained_cfg
    if getattr(module, "output_fmt", "NCHW") == "NHWC":
        module = ChannelsFirst(module)
    return ImageNetwork(module, levels.channels(), levels.reduction(), statistics["mean"], statistics["std"])


def _load_file(model: Any, path: Path, name: str) -> None:
    """Every weight of the feature layers must be in the file, and nothing else but a classifier."""
    import timm.models

    if not path.is_file():
        raise InputError(f'no weights file {path}: backbone.weights is "pretrained", "random" or a file')
    try:
        found = timm.models.load_state_dict(str(path), weights_only=True)
    except Exception as error:
        raise InputError(
            f"{path} is not a file of plain weights: save them as .safetensors or as a state dict"
        ) from error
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
            f"{path} does not fit {name}: {numbered(len(misfits), '[weight is|weights are]')} missing, "
            f"extra or of another shape, such as {misfits[0]}. Name the right model with --backbone.name"
        )
    model.load_state_dict(found, strict=False)
