"""From the train command's flags and YAML files to settings."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jsonargparse
import yaml

from refseg_fast import cli
from refseg_fast.data.datasets import DataConfig
from refseg_fast.encoders import BackboneConfig, TextConfig
from refseg_fast.errors import InputError
from refseg_fast.models import ModelConfig, SegmentationModel
from refseg_fast.models.registry import MODELS, find_model
from refseg_fast.settings import Settings, merged
from refseg_fast.training.config import RunConfig, TrainConfig
from refseg_fast.training.recipe import Recipe

USAGE = "%(prog)s [--model vlt|lscm|CLASS] [--preset tiny|small|paper] [--data PATH] [--out DIR] [options]"
SWITCHES = ("--resume", "--compile", "--skip_broken", "--print_config")
# A run's config.yaml holds whole sections, and 0.1.0's holds both, whichever model it trained.
WHOLE_SECTIONS = {
    "vlt": "channels stride num_queries queries balance attention layers heads feed_forward dropout maps",
    "lscm": "channels out_channels stride levels fusion context graph_layers alpha output_features",
}


def parse_settings(argv: Sequence[str]) -> Settings:
    """Only what the user set: flags over files, and a later file over an earlier one."""
    # The model decides which other flags exist.
    first = cli.Parser(add_help=False, allow_abbrev=False)
    first.add_argument("--config", action="append", default=[])
    first.add_argument("--model")
    known, flags = first.parse_known_args(argv)
    files = [_read_file(name) for name in known.config]
    model = known.model or merged({}, *files).get("model")
    architecture = find_model(model) if model else None
    parser = _parser(architecture, {})
    # A switch needs no value.
    flags = [
        f"{word}=true" if word in SWITCHES and following not in ("true", "false") else word
        for word, following in zip(flags, [*flags[1:], None], strict=False)
    ]
    for file, (section, names) in itertools.product(files, WHOLE_SECTIONS.items()):
        is_whole = isinstance(file.get(section), dict) and set(names.split()) <= file[section].keys()
        if is_whole and architecture and architecture.section != section:
            del file[section]
    try:
        layers = [parser.parse_object(file, defaults=False) for file in files]
        layers.append(parser.parse_args(flags, defaults=False))
    except jsonargparse.ArgumentError as error:
        raise InputError(f"{' '.join(str(error).split())[:300]} (see --help)") from None
    given = merged({}, *(layer.clone(with_meta=False).as_dict() for layer in layers))
    return given | {"model": model} if model else given


def format_help(config: TrainConfig) -> str:
    """With `config` as the defaults. Other models' sections show those of the same preset."""
    presets = []
    for architecture in MODELS.values():
        with contextlib.suppress(InputError):
            section = architecture.preset(config.run.preset).get(architecture.section, {})
            presets.append({architecture.section: section})
    parser = _parser(config.model.architecture, merged({}, *presets, config.settings()))
    parser.description = (
        "Trains a model. With no flags: the tiny VLT, on generated shapes. "
        f"The defaults shown are those of {config.model.model} and the {config.run.preset} preset."
    )
    parser.add_argument("--config", help="A YAML file of these settings, such as a run's config.yaml.")
    return parser.format_help()


def _parser(architecture: type[SegmentationModel] | None, defaults: Settings) -> jsonargparse.ArgumentParser:
    parser = jsonargparse.ArgumentParser(
        prog="python -m refseg_fast.train", usage=USAGE, print_config=None, exit_on_error=False
    )
    parser.add_argument("--print_config", type=bool, default=False, help="Prints every setting, and stops.")
    parts: list[Any] = [RunConfig, DataConfig, ModelConfig]
    for part in parts:
        skipped: set[Any] = {"architecture", "backbone", "text", "head"} if part is ModelConfig else set()
        names = {field.name for field in dataclasses.fields(part)} - skipped
        default = {name: defaults[name] for name in names & defaults.keys()}
        parser.add_class_arguments(part, as_group=False, skip=skipped, default=default)
    heads = {cls.section: cls.head_config for cls in [*MODELS.values(), architecture] if cls}
    for name, section in {"backbone": BackboneConfig, "text": TextConfig, **heads, "recipe": Recipe}.items():
        if dataclasses.fields(section):
            parser.add_class_arguments(section, name, default=defaults.get(name))
    return parser


def _read_file(name: str) -> Settings:
    """`name` may also be the YAML itself."""
    is_yaml = ":" in name and not os.path.exists(name)  # noqa: PTH110 - Path.exists fails on a long text
    try:
        text = name if is_yaml else Path(name).expanduser().read_text(encoding="utf-8-sig")
        settings = jsonargparse.get_loader("yaml")(text) or {}
    except (OSError, UnicodeDecodeError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"cannot read --config {name} ({cause}): give a YAML file in UTF-8") from None
    if not isinstance(settings, dict):
        raise InputError(f"--config {name} holds no settings: write one `name: value` a line")
    return settings
