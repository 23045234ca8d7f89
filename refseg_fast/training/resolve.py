"""A whole config: the user's settings, over a checkpoint's or a run's, over a preset's."""

from pathlib import Path

from refseg_fast.checkpoints import read_description, read_model_config
from refseg_fast.errors import InputError
from refseg_fast.models.registry import MODELS, find_model, model_name
from refseg_fast.settings import Settings, flattened, merged
from refseg_fast.training.config import FREE_ON_RESUME, TrainConfig
from refseg_fast.training.run_folder import RunFolder

DEFAULT_MODEL = "vlt"


def resolve_config(settings: Settings) -> TrainConfig:
    """`settings` have the keys of a YAML file. `model` may also be a class, and a path a `Path`."""
    asked = dict(settings)
    choice = asked.pop("model", None)
    if asked.get("data"):
        asked["data"] = str(Path(asked["data"]).expanduser().absolute())
    if asked.get("resume"):
        return _resumed(asked, choice)
    if asked.get("init"):
        initial = read_model_config(asked["init"], choice)
        architecture, model = initial.architecture, initial.settings()
    else:
        architecture = find_model(choice or DEFAULT_MODEL)
        model = {}
    preset = asked.pop("preset", None) or ("small" if asked.get("data") else "tiny")
    defaults = merged(architecture.preset(preset, asked.get("dataset")), model)
    defaults |= {"model": model_name(architecture), "preset": preset}
    if asked.get("epochs"):
        defaults["max_steps"] = None
    return TrainConfig.from_settings(architecture, merged(defaults, asked))


def _resumed(asked: Settings, choice: str | type | None) -> TrainConfig:
    name = None if choice is None else model_name(find_model(choice))
    folder = RunFolder.to_resume(asked.get("out"), name, asked.get("preset"))
    model = read_model_config(folder.state_file, choice)
    stored = read_description(folder.state_file)["state"]["config"]
    # 0.1.0 stored the sections of both of its models.
    sections = {architecture.section for architecture in MODELS.values()}
    stored = {key: value for key, value in stored.items() if key not in sections} | model.settings()
    before = TrainConfig.from_settings(model.architecture, stored).settings()
    wanted = merged(before, asked, {"out": str(folder.path), "resume": True})
    config, old = TrainConfig.from_settings(model.architecture, wanted), dict(flattened(before))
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
