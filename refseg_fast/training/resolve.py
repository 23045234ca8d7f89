"""A whole config: the user's settings, over a checkpoint's or a run's, over a preset's."""

import os
from dataclasses import asdict

from refseg_fast.checkpoints import (
    ENCODER_SETTINGS,
    FILE_SETTINGS,
    read_description,
    read_model_config,
    read_state,
    without_local_paths,
)
from refseg_fast.data.datasets import absolute_paths, default_dataset
from refseg_fast.encoders.aligned import has_image_tower
from refseg_fast.encoders.sources import name_on_this_machine, names_a_source
from refseg_fast.errors import InputError
from refseg_fast.models import SegmentationModel
from refseg_fast.models.additions.config import AdditionsConfig
from refseg_fast.models.registry import MODELS, ModelChoice, find_model, model_name
from refseg_fast.settings import Settings, flattened, from_settings, merged, user_path
from refseg_fast.training.config import FREE_ON_RESUME, RunConfig, TrainConfig
from refseg_fast.training.run_folder import RunFolder
from refseg_fast.training.unused import unused_settings

DEFAULT_MODEL = "vlt"
# What every config.yaml since 0.1.0 has held beside its model's section.
KEYS_OF_A_RUN = {
    *("model", "preset", "image_size", "backbone", "text", "recipe", "data", "dataset", "split_by", "out"),
    *("epochs", "max_steps", "seed", "init", "train_split", "val_split", "device", "precision", "compile"),
}


def resolve_config(*layers: Settings) -> TrainConfig:
    """Each layer has the keys of a YAML file, and overrides those before it.

    `model` may also be a class, and a path a `Path`.
    """
    asked = merged({}, *layers)
    choice = asked.pop("model", None)
    run = from_settings(RunConfig, {key: asked[key] for key in asked.keys() & {"out", "init", "resume"}})
    if run.resume:
        return _resumed(layers, choice, RunFolder.to_resume(run.out, _name(choice), asked.get("preset")))
    if run.init:
        initial = read_model_config(run.init, choice)
        architecture, model = initial.architecture, without_local_paths(initial.settings())
    else:
        architecture, model = find_model(DEFAULT_MODEL if choice is None else choice), {}
    asked = _asked_of(architecture, layers)
    preset = str(asked.pop("preset", _default_preset(architecture, asked, run.init)))
    dataset = asked.get("dataset") or (default_dataset(asked["data"]) if asked.get("data") else "shapes")
    defaults = merged(architecture.preset(preset, dataset), model)
    defaults |= {"model": model_name(architecture), "preset": preset}
    if not run.init:
        defaults = _for_other_encoders(defaults, dict(flattened(asked)))
    # A preset's last step belongs to its own schedule.
    if asked.get("epochs") or "recipe.min_steps" in dict(flattened(asked)):
        defaults["max_steps"] = None
    config = TrainConfig.from_settings(architecture, merged(defaults, asked))
    _refuse_unused(config, TrainConfig.from_settings(architecture, defaults), layers)
    return config


def _default_preset(architecture: type[SegmentationModel], asked: Settings, init: str | None) -> str:
    if not asked.get("data"):
        return "tiny"
    is_from_another = init and read_description(init)["training"].get("preset") != "base"
    return "small" if is_from_another or "base" not in architecture.presets else "base"


def _for_other_encoders(defaults: Settings, asked: Settings) -> Settings:
    """Some of a preset's settings belong to its own encoders, and say nothing of those that a user names."""
    own, changes = dict(flattened(defaults)), list[Settings]()
    if (backbone := asked.get("backbone.name")) not in (None, own.get("backbone.name")):
        changes.append({"backbone": {"layers": None, "image_size": None}})
    if names_a_source(str(backbone)):
        changes.append({"backbone": {"weights": "pretrained", "frozen": True}})
    if (text := asked.get("text.encoder", own.get("text.encoder"))) != own.get("text.encoder"):
        if not names_a_source(str(text)):
            changes.append({"text": {"recurrent": False}})
        if own.get("additions.similarity"):
            changes.append({"additions": {"similarity": has_image_tower(str(text))}})
    return merged(defaults, *changes)


def _name(choice: ModelChoice | None) -> str | None:
    return None if choice is None else model_name(find_model(choice))


def _is_a_run_s(layer: Settings) -> bool:
    """Such a file holds every setting, whether or not anyone chose it."""
    return layer.keys() >= KEYS_OF_A_RUN


def _asked_of(architecture: type[SegmentationModel], layers: tuple[Settings, ...]) -> Settings:
    """The layers as one, less the model's name, empty sections, and a run's sections for other models."""
    others = {other.section for other in MODELS.values()} - {architecture.section}
    may_be_empty = {"preset", "backbone", "text", "additions", "recipe", architecture.section, *others}
    asked: Settings = {}
    for layer in layers:
        left_out = {"model", *(key for key in may_be_empty if layer.get(key) in (None, {}))}
        if _is_a_run_s(layer):
            left_out |= others
            # Such a file from 0.1.0 describes a model without additions, whatever the preset has today.
            asked = merged(asked, {"additions": asdict(AdditionsConfig())})
        asked = merged(asked, {key: value for key, value in layer.items() if key not in left_out})
    if data := asked.get("data"):
        asked["data"] = absolute_paths(data)
    for section, key in FILE_SETTINGS:
        if isinstance(asked.get(section), dict) and str(source := asked[section].get(key)).startswith("~"):
            asked[section] = asked[section] | {key: str(user_path(source, f"{section}.{key}"))}
    for section, key in ENCODER_SETTINGS:
        if isinstance(asked.get(section), dict) and isinstance(
            name := asked[section].get(key), str | os.PathLike
        ):
            asked[section] = asked[section] | {key: name_on_this_machine(name)}
    return asked


def _refuse_unused(config: TrainConfig, defaults: TrainConfig, layers: tuple[Settings, ...]) -> None:
    chosen = {key for layer in layers if not _is_a_run_s(layer) for key, _ in flattened(layer)}
    values, usual = (dict(flattened(without_local_paths(each.settings()))) for each in (config, defaults))
    if "preset" in chosen and any(_is_a_run_s(f) and f["preset"] != config.run.preset for f in layers):
        raise InputError("preset does nothing beside a run's config.yaml, which sets it all: leave one out")
    for key, cause in unused_settings(config).items():
        if key in chosen and values[key] != usual[key]:
            raise InputError(f"{key} does nothing {cause}: leave it out")


def _resumed(layers: tuple[Settings, ...], choice: ModelChoice | None, folder: RunFolder) -> TrainConfig:
    architecture = read_model_config(folder.state_file, choice).architecture
    stored = read_state(folder.state_file, "config")
    name = {"model": stored.get("model")}
    before = TrainConfig.from_settings(architecture, _asked_of(architecture, (stored,)) | name).settings()
    wanted = merged(before, _asked_of(architecture, layers), {"out": str(folder.path), "resume": True})
    config, old = TrainConfig.from_settings(architecture, wanted), dict(flattened(before))
    conflicts = [
        f"{key} is {old.get(key)} there, not {value}"
        for key, value in flattened(config.settings())
        if value != old.get(key) and key not in FREE_ON_RESUME
    ]
    if conflicts:
        raise InputError(
            f"cannot resume {folder.path}: {'; '.join(conflicts)}. Leave that out, "
            "or start a new run with --init"
        )
    return config
