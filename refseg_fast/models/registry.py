"""From a model's name to its class. Only a name that the user gives is ever imported."""

import inspect
import pkgutil
import sys
from pathlib import Path

from refseg_fast.errors import InputError
from refseg_fast.models.base import SegmentationModel
from refseg_fast.models.config import ModelConfig
from refseg_fast.models.lscm.model import LSCM
from refseg_fast.models.vlt.model import VLT

MODELS: dict[str, type[SegmentationModel]] = {
    "vlt": VLT,
    "lscm": LSCM,
}

ModelChoice = str | type[SegmentationModel]
"""A registered name, `package.module.Class`, or the class itself."""


def find_model(choice: ModelChoice) -> type[SegmentationModel]:
    found: object = choice
    if isinstance(choice, str):
        found = MODELS[choice] if choice in MODELS else _imported(choice)
    if not (isinstance(found, type) and issubclass(found, SegmentationModel)):
        raise InputError(
            f"{choice} is not a model: make it a subclass of refseg_fast.models.SegmentationModel"
        )
    return found


def _imported(path: str) -> object:
    if "." not in path:
        raise InputError(f"unknown model {path!r}: choose {', '.join(MODELS)} or your package.module.Class")
    # `python -m` looks in the working folder, and a console command does not.
    if (working_folder := str(Path.cwd())) not in sys.path:
        sys.path.append(working_folder)
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"cannot import the model {path} ({error}): write package.module.Class, "
            "and run from its folder or put that on PYTHONPATH"
        ) from error


def model_name(architecture: type[SegmentationModel]) -> str:
    """What `--model` takes for this class."""
    for name, registered in MODELS.items():
        if registered is architecture:
            return name
    module = architecture.__module__
    if module == "__main__" and hasattr(sys.modules[module], "__file__"):
        spec = sys.modules[module].__spec__
        module = spec.name if spec else Path(inspect.getfile(architecture)).stem
    return f"{module}.{architecture.__name__}"


def stored_model(name: str, given: ModelChoice | None, origin: object) -> type[SegmentationModel]:
    """The class for the file `origin`, which names its model. That name is looked up, and not imported."""
    if given is None:
        if name not in MODELS:
            raise InputError(
                f"{origin} holds the model {name}, which is not built in. If you trust that code, "
                "pass its class as --model, or as model= in Python"
            )
        return MODELS[name]
    architecture = find_model(given)
    # The class may have moved to another module since.
    if model_name(architecture).rpartition(".")[2] != name.rpartition(".")[2]:
        remedy = "leave out --model" if name in MODELS else "pass that class"
        raise InputError(f"{origin} holds the model {name}, not {model_name(architecture)}: {remedy}")
    return architecture


def model_preset(model: ModelChoice, preset: str) -> ModelConfig:
    """The settings of "vlt", "lscm" or a class of your own, in a preset such as "tiny" or "paper".

    Examples:
        >>> from refseg_fast.models import model_preset
        >>> config = model_preset("lscm", "paper")
        >>> config.image_size, config.head.channels
        (320, 1000)
    """
    architecture = find_model(model)
    settings = architecture.preset(preset) | {"model": model_name(architecture)}
    return ModelConfig.from_settings(architecture, settings)


def build_model(config: ModelConfig, vocabulary_size: int, *, pretrained: bool = False) -> SegmentationModel:
    """A new model. The backbone gets the weights that the config names only if `pretrained`.

    Examples:
        >>> from refseg_fast.models import build_model, model_preset
        >>> model = build_model(model_preset("vlt", "tiny"), vocabulary_size=100).eval()
        >>> images = torch.zeros(1, 3, 64, 64, dtype=torch.uint8)
        >>> tokens, parents = torch.tensor([[2, 3], [4, 0]]), torch.full((2, 2), -1)  # 0 is padding.
        >>> model(images, tokens, parents, image_index=torch.tensor([0, 0])).shape
        torch.Size([2, 1, 64, 64])
    """
    return config.architecture(config, vocabulary_size, pretrained=pretrained)
