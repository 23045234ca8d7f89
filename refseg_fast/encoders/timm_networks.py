"""timm's convolutional models as image networks."""

from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from refseg_fast.encoders.network import BackboneConfig, ImageNetwork, misfit_weights
from refseg_fast.errors import InputError


class SubsamplingConv(nn.Conv2d):
    """A strided 1×1 convolution that skips pixels first.

    With under 16 channels, stored last, torch's own corrupts the heap in its backward on a CPU.
    """

    def forward(self, features: Tensor) -> Tensor:
        kept = features[..., :: self.stride[0], :: self.stride[1]]
        return F.conv2d(kept, self.weight, self.bias, groups=self.groups)


def timm_network(config: BackboneConfig) -> ImageNetwork:
    module: Any = _feature_extractor(config, config.weights)
    for layer in module.modules():
        is_pointwise = type(layer) is nn.Conv2d and (layer.kernel_size, layer.padding) == ((1, 1), (0, 0))
        if is_pointwise and layer.stride != (1, 1) and layer.in_channels < 16:
            layer.__class__ = SubsamplingConv
    levels, statistics = module.feature_info, module.pretrained_cfg
    return ImageNetwork(module, levels.channels(), levels.reduction(), statistics["mean"], statistics["std"])


def _feature_extractor(config: BackboneConfig, weights: str) -> nn.Module:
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
        _load_file(whole, Path(weights).expanduser(), config.name)
        overlay = {"state_dict": whole.state_dict()}
        return timm.create_model(
            config.name, features_only=True, pretrained=True, pretrained_cfg_overlay=overlay, **options
        )
    return network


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
