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
    """A module from tokens `[E,T]` to `TextFeatures` of width `channels`.

    `default` names the encoder to build if the config names none.

    Examples:
        >>> from refseg_fast.encoders import TextConfig, build_text_encoder
        >>> encoder = build_text_encoder(TextConfig(), vocabulary_size=100, channels=32)
        >>> encoder(torch.tensor([[2, 3, 0]])).words.shape
        torch.Size([1, 3, 32])
    """
    if config.is_pretrained:
        return PretrainedTextEncoder(config, channels)
    name = config.encoder or default
    if name not in TEXT_ENCODERS:
        raise InputError(
            f"unknown text.encoder {name!r}: choose from {', '.join(TEXT_ENCODERS)}, "
            "or give OWNER/NAME on the hub, or a folder as ./NAME"
        )
    return TEXT_ENCODERS[name](config, vocabulary_size, channels)
