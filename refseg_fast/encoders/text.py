"""The text encoders by name. Each is built from the config, the vocabulary's size and its output's width."""

from collections.abc import Callable

from torch import nn

from refseg_fast.encoders.pretrained_text import PretrainedTextEncoder
from refseg_fast.encoders.recurrent import GRUEncoder, LSTMEncoder
from refseg_fast.encoders.text_features import TextConfig
from refseg_fast.errors import InputError

TEXT_ENCODERS: dict[str, Callable[[TextConfig, int, int], nn.Module]] = {
    "gru": GRUEncoder,
    "lstm": LSTMEncoder,
}


def build_text_encoder(
    config: TextConfig, vocabulary_size: int, channels: int, default: str = "gru"
) -> nn.Module:
    """A module from tokens to `TextFeatures`. `default` is the model's own choice."""
    if config.is_pretrained:
        return PretrainedTextEncoder(config, channels)
    name = config.encoder or default
    if name not in TEXT_ENCODERS:
        raise InputError(
            f"unknown text.encoder {name!r}: choose from {', '.join(TEXT_ENCODERS)}, "
            "or give OWNER/NAME on the hub, or a folder as ./NAME"
        )
    return TEXT_ENCODERS[name](config, vocabulary_size, channels)
