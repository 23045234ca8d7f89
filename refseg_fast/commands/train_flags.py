"""From the train command's flags and YAML files to settings."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import jsonargparse

from refseg_fast import cli
from refseg_fast.commands.config_files import read_config_file
from refseg_fast.data.datasets import DataConfig
from refseg_fast.encoders import BackboneConfig, TextConfig
from refseg_fast.errors import InputError
from refseg_fast.models import ModelConfig, SegmentationModel
from refseg_fast.models.additions.config import AdditionsConfig
from refseg_fast.models.registry import MODELS, find_model
from refseg_fast.settings import Settings, merged
from refseg_fast.training.config import RunConfig, TrainConfig
from refseg_fast.training.recipe import Recipe

USAGE = "%(prog)s [--model vlt|lscm|CLASS] [--preset NAME] [--data PATH...] [--out DIR] [options]"
SWITCHES = ("--resume", "--compile", "--skip_broken", "--print_config")


def parse_settings(argv: Sequence[str]) -> list[Settings]:
    """Only what the user set: each file's settings in turn, and then the flags'."""
    # The model decides which other flags exist.
    first = cli.Parser(add_help=False, allow_abbrev=False)
    first.add_argument("--config", action="append", default=[])
    first.add_argument("--model")
    # Paths are taken as they are typed, and not as YAML.
    first.add_argument("--data", "--data+", nargs="+", action="extend")
    known, flags = first.parse_known_args(argv)
    files = [read_config_file(name) for name in known.config]
    model = merged({}, *files).get("model") if known.model is None else known.model
    parser = _parser(None if model is None else find_model(model), {})
    # A switch needs no value.
    flags = [
        f"{word}=true" if word in SWITCHES and following.startswith("-") else word
        for word, following in zip(flags, [*flags[1:], "-"], strict=False)
    ]
    try:
        parsed = [parser.parse_object(file, defaults=False) for file in files]
        parsed.append(parser.parse_args(flags, defaults=False))
    except Exception as error:  # Not only ArgumentError: it lets its YAML loader's errors through.
        raise InputError(f"{' '.join(str(error).split())[:300]} (see --help)") from None
    layers = [layer.clone(with_meta=False).as_dict() | {"model": model} for layer in parsed]
    if known.data:
        layers[-1]["data"] = None if known.data == ["null"] else known.data
    return layers


def format_help(config: TrainConfig) -> str:
    """With `config` as the defaults. Other models' sections show those of the same preset."""
    presets = []
    for architecture in MODELS.values():
        with contextlib.suppress(InputError):
            section = architecture.preset(config.run.preset).get(architecture.section, {})
            presets.append({architecture.section: section})
    parser = _parser(config.model.architecture, merged({}, *presets, config.settings()))
    parser.description = (
        "Trains a model, and writes it to a run folder. With no flags, it trains the tiny VLT on generated "
        "shapes. To teach the starter model your own objects, pass --init starter --data PATH. "
        f"The defaults shown are those of {config.model.model} and the {config.run.preset} preset."
    )
    parser.add_argument("--config", help="A YAML file of these settings, such as a run's config.yaml.")
    return parser.format_help()


def _parser(architecture: type[SegmentationModel] | None, defaults: Settings) -> jsonargparse.ArgumentParser:
    parser = jsonargparse.ArgumentParser(
        prog=cli.program("train"), usage=USAGE, print_config=None, exit_on_error=False
    )
    parser.add_argument("--print_config", type=bool, default=False, help="Prints every setting, and stops.")
    parts: list[Any] = [RunConfig, DataConfig, ModelConfig]
    for part in parts:
        skipped: set[Any] = (
            {"architecture", "backbone", "text", "head", "additions"} if part is ModelConfig else set()
        )
        names = {field.name for field in dataclasses.fields(part)} - skipped
        default = {name: defaults[name] for name in names & defaults.keys()}
        parser.add_class_arguments(part, as_group=False, skip=skipped, default=default)
    heads = {cls.section: cls.head_config for cls in [*MODELS.values(), architecture] if cls}
    sections = {"backbone": BackboneConfig, "text": TextConfig, **heads, "additions": AdditionsConfig}
    for name, section in (sections | {"recipe": Recipe}).items():
        if dataclasses.fields(section):
            parser.add_class_arguments(section, name, default=defaults.get(name))
    return parser
