"""From the command line to a config: a preset, under a checkpoint's or a run's settings, under the flags."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jsonargparse

from refseg_fast.checkpoints import read_description
from refseg_fast.errors import InputError
from refseg_fast.models.config import from_fields
from refseg_fast.training.config import FREE_ON_RESUME, TrainConfig, preset_config
from refseg_fast.training.run_folder import RunFolder

DESCRIPTION = (
    "Trains VLT or LSCM. With no flags: the tiny VLT, on generated shapes. The defaults shown are tiny's."
)
USAGE = "%(prog)s [--model vlt|lscm] [--preset tiny|small|paper] [--data PATH] [--out DIR] [options]"
SWITCHES = ("resume", "compile", "skip_broken")


def parse_config(argv: Sequence[str]) -> TrainConfig:
    asked = _given(argv)
    if asked.get("resume"):
        return _resumed(asked)
    initial = read_description(asked["init"])["config"] if asked.get("init") else {}
    model = asked.get("model") or initial.get("model", "vlt")
    preset: Any = asked.get("preset") or ("small" if asked.get("data") else "tiny")
    defaults = dataclasses.asdict(preset_config(model, preset, asked.get("dataset"))) | initial
    if asked.get("epochs"):
        defaults["max_steps"] = None
    return from_fields(TrainConfig, _merged(defaults, _with_absolute_data(asked)))


def _resumed(asked: dict[str, Any]) -> TrainConfig:
    folder = RunFolder.to_resume(asked.get("out"), asked.get("model"), asked.get("preset"))
    stored = folder.stored_config()
    wanted = _merged(stored, _with_absolute_data(asked)) | {"out": str(folder.path), "resume": True}
    before = dict(_flattened(stored))
    conflicts = [
        f"{name} is {before[name]} there, not {value}"
        for name, value in _flattened(wanted)
        if value != before[name] and name not in FREE_ON_RESUME
    ]
    if conflicts:
        raise InputError(
            f"cannot resume {folder.path}: {'; '.join(conflicts)}. Leave that out, "
            "or start a new run with --init"
        )
    return from_fields(TrainConfig, wanted)


def _given(argv: Sequence[str]) -> dict[str, Any]:
    """Only what the user set, by flag or in a file."""
    parser = jsonargparse.ArgumentParser(
        prog="python -m refseg_fast.train",
        usage=USAGE,
        print_config=None,
        description=DESCRIPTION,
        exit_on_error=False,
    )
    parser.add_argument(
        "--config", action="config", help="A YAML file of these settings, such as a run's config.yaml."
    )
    parser.add_class_arguments(
        TrainConfig, as_group=False, default=dataclasses.asdict(preset_config("vlt", "tiny"))
    )
    # A switch needs no value.
    spelled = [
        f"{word}=true" if word[2:] in SWITCHES and following not in ("true", "false") else word
        for word, following in zip(argv, [*argv[1:], None], strict=False)
    ]
    try:
        values = parser.parse_args(spelled, defaults=False).as_dict()
    except jsonargparse.ArgumentError as error:
        raise InputError(f"{' '.join(str(error).split())[:300]} (see --help)") from None
    values.pop("config", None)
    return values


def _with_absolute_data(asked: dict[str, Any]) -> dict[str, Any]:
    return asked | {"data": str(Path(asked["data"]).expanduser().absolute())} if asked.get("data") else asked


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return base | {k: _merged(base[k], v) if isinstance(v, dict) else v for k, v in changes.items()}


def _flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
