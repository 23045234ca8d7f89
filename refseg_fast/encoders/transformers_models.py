"""Builds one tower of a transformers model from a config and tensors. The library never sees their folder."""

import contextlib
import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from refseg_fast.encoders.origins import Origin, Weights, known_origin
from refseg_fast.errors import InputError

# These can name code to fetch, other files to open, or a path of the machine that saved the model.
_NOT_READ = ("implementation", "auto_map", "transformers_weights", "name_or_path", "id2label", "label2id")
_SUB_CONFIGS = {"image": "vision_config", "text": "text_config"}
_MAIN_INPUTS = {"image": "pixel_values", "text": "input_ids"}
# No result that we take depends on these.
_UNUSED = ("pooler.", "mask_token")


def plain_config(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: plain_config(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not key.startswith("_") and not any(word in key for word in _NOT_READ)
    }


def transformers_model(origin: Origin, weights: Weights | None) -> Any:
    """In float32 and in eval mode."""
    from transformers.initialization import no_init_weights

    with _quietly():
        model_class, config = _class_and_config(origin)
        takes_pooling = "add_pooling_layer" in inspect.signature(model_class).parameters
        options = {"add_pooling_layer": False} if takes_pooling else {}
        if weights is None:
            # A checkpoint's weights are about to replace them.
            with no_init_weights() if known_origin(origin.name, origin.tower) else contextlib.nullcontext():
                return model_class(config, **options).float().eval()
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=weights,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    missing = [key for key in report["missing_keys"] if not any(part in key for part in _UNUSED)]
    if misfits := sorted([*missing, *(key for key, *_ in report["mismatched_keys"])]):
        raise InputError(
            f"the weights of {origin.name} do not fit its config: {len(misfits)} are missing or of another "
            f"shape, such as {misfits[0]}. Get the model again"
        )
    return model


def _class_and_config(origin: Origin) -> tuple[Any, Any]:
    import transformers

    settings = plain_config(copy.deepcopy(origin.description["config"]))
    kind = str(settings.get("model_type"))
    if kind not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"transformers {transformers.__version__} has no model of the type {kind}, as {origin.name} is, "
            "and a model's own code is never run: upgrade transformers, or choose another encoder"
        )
    unsuitable = InputError(
        f"{origin.name}, of the type {kind}, is no plain {origin.tower} encoder: choose another"
    )
    # With these, the library would fetch or build more than the config says.
    if kind.startswith("timm") or any(key.startswith(("backbone", "quantization")) for key in settings):
        raise unsuitable
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(settings)
    except Exception as error:
        raise InputError(
            f"the config of {origin.name} is not valid ({brief(error)}): get it again"
        ) from error
    config = getattr(config, _SUB_CONFIGS[origin.tower], config)
    model_class: Any = getattr(transformers, type(config).__name__.removesuffix("Config") + "Model", None)
    is_half = getattr(config, "is_encoder_decoder", False) or hasattr(config, "vision_config")
    if is_half or getattr(model_class, "main_input_name", None) != _MAIN_INPUTS[origin.tower]:
        raise unsuitable
    config.return_dict, config.output_hidden_states, config.output_attentions = True, False, False
    return model_class, config


def brief(error: Exception) -> str:
    return " ".join(str(error).split())[:160]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Its report of the weights that go unused, and its progress bar, say nothing to our users."""
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
