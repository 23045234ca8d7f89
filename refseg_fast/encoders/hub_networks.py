"""An image network by its name on the hub, or from a folder. Its config tells which library saved it."""

from typing import Any

from refseg_fast.encoders import timm_networks, transformers_networks
from refseg_fast.encoders.network import BackboneConfig, ImageNetwork
from refseg_fast.encoders.origins import open_encoder
from refseg_fast.encoders.sources import Source
from refseg_fast.errors import InputError


def hub_network(config: BackboneConfig, levels: int) -> ImageNetwork:
    if config.weights not in ("pretrained", "random"):
        raise InputError(
            f"{config.name} brings its own weights: leave out --backbone.weights, "
            "and give the folder that holds yours as --backbone.name"
        )
    origin, weights = open_encoder(
        config.name, "image", _describe, with_weights=config.weights == "pretrained"
    )
    if "architecture" in origin.description:
        return timm_networks.saved_network(config, levels, origin, weights)
    return transformers_networks.transformers_network(config, levels, origin, weights)


def _describe(source: Source) -> dict[str, Any]:
    library = timm_networks if "pretrained_cfg" in source.config() else transformers_networks
    return library.describe(source)
