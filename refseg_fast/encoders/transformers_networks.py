"""The image models of transformers as image networks: those of one grid, as ViT, and those in stages."""

import contextlib
import inspect
import math
import threading
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from refseg_fast.encoders.network import BackboneConfig, ImageNetwork, chosen_layers, whole_patches
from refseg_fast.encoders.origins import Origin, Weights, is_rebuilding, mark
from refseg_fast.encoders.sources import Source
from refseg_fast.encoders.transformers_models import brief, plain_config, transformers_model
from refseg_fast.errors import InputError
from refseg_fast.ops.inputs import follow_autocast

_FINAL_NORMS = ("layernorm", "post_layernorm", "norm")


class TransformersNetwork(nn.Module):
    """The results of the model's layers named `taps`, as feature maps.

    Tokens go through the model's final norm, named `norm`, or else through one without weights.
    """

    def __init__(self, model: nn.Module, taps: list[str], grid: int | None, norm: str | None) -> None:
        super().__init__()
        self.model, self.taps, self.grid, self.norm = model, taps, grid, norm
        interpolates = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if interpolates else {}

    def forward(self, images: Tensor) -> list[Tensor]:
        tapped = (
            torch.compiler.disable(self._tapped) if torch.compiler.is_dynamo_compiling() else self._tapped
        )
        return [result if result.dim() == 4 else self._as_map(result) for result in tapped(images)]

    def _tapped(self, images: Tensor) -> list[Tensor]:
        """Not by `output_hidden_states`, whose hooks stay, and would pass for a user's."""
        results, thread = [], threading.get_ident()

        def keep(_: nn.Module, __: Any, result: Any) -> None:
            if threading.get_ident() == thread:
                results.append(result if isinstance(result, Tensor) else result[0])

        with contextlib.ExitStack() as hooks:
            for name in self.taps:
                hooks.enter_context(self.model.get_submodule(name).register_forward_hook(keep))
            self.model(images, **self.options)
        return results

    def _as_map(self, tokens: Tensor) -> Tensor:
        grid = self.grid or math.isqrt(tokens.shape[1])
        patches = tokens[:, -grid * grid :]  # Class tokens and registers come first.
        normed = (
            getattr(self.model, self.norm)(patches) if self.norm else F.layer_norm(patches, patches.shape[2:])
        )
        # Autocast leaves a norm in float32, which would double the feature cache.
        return follow_autocast(normed)[0].unflatten(1, (grid, grid)).permute(0, 3, 1, 2)


def describe(source: Source) -> dict[str, Any]:
    """Its config, and its normalisation of colours from 0 to 1, if it states one."""
    description = {"config": plain_config(source.config())}
    processor = source.settings("preprocessor_config.json")
    processor = processor or source.settings("processor_config.json").get("image_processor", {})
    mean, std = processor.get("image_mean"), processor.get("image_std")
    if processor.get("do_normalize") is False:
        mean, std = 0, 1
    if mean is None or std is None:
        return description
    scale = 255 * (processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1)
    mean, std = (
        (torch.tensor(values, dtype=torch.float64) / scale).expand(3).tolist() for values in (mean, std)
    )
    return description | {"mean": mean, "std": std}


def transformers_network(
    config: BackboneConfig, levels: int, origin: Origin, weights: Weights | None
) -> ImageNetwork:
    if config.output_stride:
        raise InputError(f"{origin.name} cannot be dilated: pass --backbone.output_stride null")
    mean, std = config.mean or origin.description.get("mean"), config.std or origin.description.get("std")
    if not (mean and std):
        raise InputError(
            f"{origin.name} does not say how its colours are normalised: save its image processor beside it, "
            "or pass --backbone.mean and --backbone.std"
        )
    model = transformers_model(origin, weights)
    mark(model, origin)
    own = model.config
    side = config.image_size or getattr(own, "image_size", 224)
    if hasattr(own, "depths"):
        network, side = _in_stages(config, model, side, origin.name)
        maps = _tried(network, side, origin.name)
        channels, strides = [m.shape[1] for m in maps], [round(side / m.shape[2]) for m in maps]
        return ImageNetwork(network, channels, strides, mean, std, side)
    if not isinstance(getattr(own, "patch_size", None), int) or hasattr(own, "num_detection_tokens"):
        raise _unknown_layers(origin.name)
    side, blocks = whole_patches(side, own.patch_size), _list_of(model, own.num_hidden_layers, origin.name)
    taps = [f"{blocks}.{layer - 1}" for layer in chosen_layers(config, levels, own.num_hidden_layers)]
    norm = next((name for name in _FINAL_NORMS if isinstance(getattr(model, name, None), nn.LayerNorm)), None)
    network = TransformersNetwork(model, taps, side // own.patch_size, norm)
    # A masked autoencoder shuffles its patches.
    if not is_rebuilding():
        first, second = (_tried(network, side, origin.name)[-1] for _ in range(2))
        if not torch.allclose(first, second, rtol=1e-3, atol=1e-3):
            raise _unknown_layers(origin.name)
    return ImageNetwork(
        network, [own.hidden_size] * len(taps), [own.patch_size] * len(taps), mean, std, side, True
    )


def _in_stages(config: BackboneConfig, model: Any, side: int, name: str) -> tuple[TransformersNetwork, int]:
    own = model.config
    stages = _list_of(model, len(own.depths), name)
    # Swin's stages end by halving their grid.
    taps = [
        f"{stages}.{number}" + (f".blocks.{len(stage.blocks) - 1}" if hasattr(stage, "blocks") else "")
        for number, stage in enumerate(model.get_submodule(stages))
    ]
    if hasattr(own, "window_size"):
        stride = own.patch_size << (len(taps) - 1)
        side = whole_patches(max(side, own.window_size * stride), stride)
    return TransformersNetwork(model, taps, None, None), side


def _list_of(model: nn.Module, count: int, name: str) -> str:
    """The name of the outermost list of that many layers."""
    lists = [n for n, part in model.named_modules() if isinstance(part, nn.ModuleList) and len(part) == count]
    if not lists:
        raise _unknown_layers(name)
    return min(lists, key=lambda found: found.count("."))


def _unknown_layers(name: str) -> InputError:
    return InputError(
        f"the layers of {name} make no feature maps that can be read: choose timm's version of it"
    )


@torch.no_grad()
def _tried(network: TransformersNetwork, side: int, name: str) -> list[Tensor]:
    try:
        maps = network(torch.linspace(-1, 1, 3 * side * side).view(1, 3, side, side))
    except (RuntimeError, ValueError, TypeError) as error:
        raise InputError(
            f"{name} cannot run at {side} pixels ({brief(error)}): pass its own side as "
            "--backbone.image_size, or choose timm's version of it"
        ) from error
    if len(maps) != len(network.taps) or any(level.shape[2] != level.shape[3] for level in maps):
        raise _unknown_layers(name)
    return maps
