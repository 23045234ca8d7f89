"""Settings are nested dicts, as in a YAML file. Each section of them becomes a checked dataclass."""

import dataclasses
import math
import os
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from refseg_fast.errors import InputError

Settings = dict[str, Any]


def merged(base: Mapping[str, Any], *layers: Mapping[str, Any]) -> Settings:
    """Each layer overrides those before it, key by key."""
    result = dict(base)
    for layer in layers:
        for name, value in layer.items():
            both_nested = isinstance(value, dict) and isinstance(result.get(name), dict)
            result[name] = merged(result[name], value) if both_nested else value
    return result


def flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def take_settings(cls: Any, settings: Settings) -> Settings:
    """Removes and returns those that are fields of `cls`."""
    return {
        field.name: settings.pop(field.name) for field in dataclasses.fields(cls) if field.name in settings
    }


def from_settings[Section](cls: type[Section], settings: Any, prefix: str = "") -> Section:
    """The inverse of `dataclasses.asdict`. `prefix` is the section's name in messages, with its dot."""
    if not isinstance(settings, dict):
        raise InputError(f"{prefix[:-1]} is a section: give it as a dict of settings, not {settings!r}")
    hints, values = get_type_hints(cls), {}
    for name, value in settings.items():
        if name not in hints:
            raise InputError(f"there is no setting {prefix}{name}: choose from {', '.join(hints)}")
        hint = hints[name]
        if dataclasses.is_dataclass(hint):
            value = from_settings(hints[name], value, f"{prefix}{name}.")
        elif isinstance(value, list) and get_origin(hint) is tuple:
            value = tuple(value)
        elif isinstance(value, os.PathLike) and _has_type("", hint):
            value = os.fspath(value)
        elif (value is None and not _has_type(None, hint)) or (
            value == "" and getattr(cls, name, None) != ""
        ):
            # An empty text comes from a shell variable that is not set, and must not pass for "not given".
            raise InputError(f"{prefix}{name} is empty: give it a value, or leave it out")
        elif not _has_type(value, hint):
            expected = hint.__name__ if isinstance(hint, type) else str(hint).replace("typing.", "")
            if get_origin(hint) is Literal:
                expected = " or ".join(map(str, get_args(hint)))
            raise InputError(f"{prefix}{name} must be {expected}, not {value!r}")
        values[name] = value
    return cls(**values)


def _has_type(value: Any, hint: Any) -> bool:
    if get_origin(hint) is Literal:
        return value in get_args(hint)
    if get_origin(hint) in (Union, types.UnionType):
        return any(_has_type(value, option) for option in get_args(hint))
    if hint in (int, float):
        return isinstance(value, int | hint) and not isinstance(value, bool)
    return isinstance(value, hint) if hint in (bool, str, types.NoneType) else True


def user_path(written: Any, name: str) -> Path:
    """With `~` as a shell reads it. `name` is the setting's, for a message."""
    if not isinstance(written, str | os.PathLike) or written == "" or "\0" in str(written):
        raise InputError(f"{name} must be a path, not {written!r}")
    return Path(os.path.expanduser(written))  # noqa: PTH111 - Path's own fails on a name such as ~old.jpg


def require_at_least(least: int, section: object, prefix: str, *names: str) -> None:
    for name in names:
        value = getattr(section, name)
        if isinstance(value, int | float) and not least <= value < math.inf:
            raise InputError(f"{prefix}{name} must be at least {least}, not {value}")


def require_at_most(most: int, section: object, prefix: str, *names: str) -> None:
    for name in names:
        value = getattr(section, name)
        if isinstance(value, int) and value > most:
            raise InputError(f"{prefix}{name} must be at most {most}, not {value}")


def require_probability(name: str, value: float) -> None:
    if not 0 <= value < 1:
        raise InputError(f"{name} must be from 0 to below 1, not {value}")


def new_file(written: str | Path, name: str) -> Path:
    path = user_path(written, name)
    if path.exists() or not path.parent.is_dir():
        raise InputError(f"{name} must be a new file in a folder that exists, and {path} is not")
    return path
