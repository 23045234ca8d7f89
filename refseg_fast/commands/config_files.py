"""YAML files of settings."""

import os
from collections.abc import Iterator

import jsonargparse
import yaml

from refseg_fast.errors import InputError
from refseg_fast.settings import Settings, merged, user_path


def read_config_file(name: str) -> Settings:
    """`name` may also be the YAML itself. A key such as `recipe.epochs` joins its section."""
    is_yaml = ":" in name and not os.path.exists(name)  # noqa: PTH110 - Path.exists fails on a long text
    label = "--config" if is_yaml else f"--config {name}"
    try:
        text = name if is_yaml else user_path(name, "--config").read_text(encoding="utf-8-sig")
        keys = list(_keys(yaml.compose(text, yaml.SafeLoader)))
        # The line's end tells the loader that `recipe:` is YAML, and not a word.
        settings = jsonargparse.get_loader("yaml")(f"{text}\n#") if keys else yaml.safe_load(text) or {}
    except Exception as error:  # The loaders raise many kinds beside their own.
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"cannot read {label} ({cause}): give a YAML file in UTF-8") from None
    if not isinstance(settings, dict):
        raise InputError(f"{label} holds no settings: write one `name: value` a line")
    # YAML's loaders keep the last, and drop the other without a word.
    if twice := next((key for key in keys if keys.count(key) > 1), None):
        raise InputError(f"{label} has {twice} twice: make the two into one")
    return merged({}, *(_nested(str(key), value) for key, value in settings.items()))


def _keys(node: yaml.Node | None, prefix: str = "") -> Iterator[str]:
    for key, value in node.value if isinstance(node, yaml.MappingNode) else []:
        yield f"{prefix}{key.value}"
        yield from _keys(value, f"{prefix}{key.value}.")


def _nested(key: str, value: object) -> Settings:
    section, dot, rest = key.partition(".")
    return {section: _nested(rest, value) if dot else value}
