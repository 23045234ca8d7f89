"""Binds the reference to a fast module's parameters. Only this file knows the fast side, and only by name."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from refseg_fast.reference import additions, backbone, lscm, lscm_ablations, text, vlt

_ReadSettings = Callable[[Any], dict[str, Any]]


def _attributes(*names: str) -> _ReadSettings:
    return lambda module: {name: getattr(module, name) for name in names}


def _vlt_settings(model: Any) -> dict[str, Any]:
    config, layers = model.config, model.config.head
    grid = config.image_size // layers.stride
    return {
        "image_size": config.image_size,
        "grid": grid,
        "max_words": config.text.max_words,
        "positions": vlt.sine_positions(grid, layers.channels),
        **_attributes("attention", "queries", "balance", "maps")(layers),
        "additions": model.additions,
    }


def _lscm_settings(model: Any) -> dict[str, Any]:
    size = model.config.image_size
    coordinates = lscm.coordinates(size // model.config.head.stride)
    return {
        "image_size": size,
        "coordinates": coordinates,
        "length": model.levels[0].length,
        "additions": model.additions,
    }


def _additions_settings(module: Any) -> dict[str, Any]:
    return _attributes("grid", "presence")(module) | {"distances": additions.cell_distances(2 * module.grid)}


def _pretrained_text_settings(encoder: Any) -> dict[str, Any]:
    read = _attributes(
        "frozen", "closing_tokens", "length", "sees_padding", "has_own_pooling", "is_recurrent"
    )
    return read(encoder) | {"opening": encoder.before.tolist(), "closing": encoder.after.tolist()}


# From the name of a fast class to its reference form, and how to read that form's settings.
_FORMS: dict[str, tuple[type[nn.Module], _ReadSettings]] = {
    "ConvBlock": (backbone.ConvBlock, _attributes()),
    "TinyNetwork": (backbone.TinyNetwork, _attributes()),
    "Backbone": (backbone.Backbone, _attributes("levels", "frozen", "is_bgr", "side", "aligned")),
    "AlignedEncoder": (
        backbone.AlignedEncoder,
        lambda e: {"side": e.side, "colour_mean": e.mean, "colour_std": e.std},
    ),
    "Additions": (additions.Additions, _additions_settings),
    "Grouping": (additions.Grouping, _attributes()),
    "Refiner": (additions.Refiner, _attributes()),
    "GRUEncoder": (text.GRUEncoder, _attributes()),
    "LSTMEncoder": (text.LSTMEncoder, _attributes()),
    "PretrainedTextEncoder": (text.PretrainedTextEncoder, _pretrained_text_settings),
    "QueryGeneration": (vlt.QueryGeneration, _attributes()),
    "QueryBalance": (vlt.QueryBalance, _attributes()),
    "MaskDecoder": (vlt.MaskDecoder, _attributes()),
    "Attention": (vlt.Attention, _attributes("heads")),
    "Layer": (vlt.TransformerLayer, _attributes()),
    "VLT": (vlt.VLT, _vlt_settings),
    "MutanFusion": (lscm.MutanFusion, _attributes("heads", "length")),
    "LinguisticContext": (lscm.LinguisticContext, _attributes("alpha", "normalize", "adaptive", "output")),
    "DualPathFusion": (lscm.DualPathFusion, _attributes()),
    "Level": (lscm.Level, _attributes("length", "outputs_multimodal", "context")),
    "LSCM": (lscm.LSCM, _lscm_settings),
    "ConcatFusion": (lscm_ablations.ConcatFusion, _attributes("length")),
    "ConcatLevels": (lscm_ablations.ConcatLevels, _attributes()),
    "GatedLevels": (lscm_ablations.GatedLevels, _attributes()),
}
# These only call another library's model, in plain torch, so the reference takes them as it takes that model.
_AROUND_A_LIBRARY = {"TransformersNetwork", "ChosenLayers", "ChannelsFirst"}


def twin[Module: nn.Module](module: Module) -> Module:
    """The module or model as the paper writes it, on the original's parameters, saved buffers and hooks.

    `module` may also be a model of your own that holds ours. The twin starts in the original's train or eval
    mode. Wrap or replace layers before this call, and compile after it.

    Examples:
        >>> from refseg_fast.nn import MaskDecoder
        >>> from refseg_fast.reference import twin
        >>> decoder, maps = MaskDecoder(16, 32).eval(), torch.randn(2, 16, 13, 13)
        >>> torch.allclose(decoder(maps), twin(decoder)(maps), atol=1e-4)
        True
    """
    if "forward" in vars(module) and any(_fast_class(part) for part in module.modules()):
        raise TypeError(f"this {type(module).__name__} is compiled or patched: take the twin before that")
    fast_class = _fast_class(module)
    result = _copy(module, type(module)) if fast_class is None else _reference_form(module, fast_class)
    result._modules = {
        name: None if child is None else twin(child) for name, child in module._modules.items()
    }
    return result


def _fast_class(module: nn.Module) -> type[nn.Module] | None:
    """The class of ours that has a reference form, or else that computes something, if `module` is of one."""
    ours = [
        cls
        for cls in type(module).__mro__
        if cls.__module__.startswith("refseg_fast.") and not cls.__module__.startswith(__package__)
    ]
    known = [cls for cls in ours if cls.__name__ in _FORMS]
    own = [cls for cls in ours if cls is type(module) and cls.__name__ not in _AROUND_A_LIBRARY]
    return next(iter(known or own), None)


def _copy(module: nn.Module, cls: type[nn.Module]) -> Any:
    # Not copy.copy, which a parametrised layer refuses.
    result = object.__new__(cls)
    vars(result).update(vars(module))
    vars(result).pop("_compiled_call_impl", None)  # Module.compile() binds it to the original.
    return result


def _reference_form(module: nn.Module, fast_class: type[nn.Module]) -> Any:
    if fast_class.__name__ not in _FORMS or type(module).forward is not fast_class.forward:
        raise TypeError(f"{type(module).__name__} has a forward of its own, with no reference form")
    form, read_settings = _FORMS[fast_class.__name__]
    if parametrize.is_parametrized(module):
        # A parametrised tensor is a property of a class made for that one module.
        properties = {name: value for name, value in vars(type(module)).items() if type(value) is property}
        form = type(form.__name__, (form,), properties)

    # What every torch module holds, and nothing that the fast class added.
    result = object.__new__(form)
    vars(result).update({name: vars(module)[name] for name in vars(nn.Module())})
    settings = read_settings(module)
    tables = {name: value for name, value in settings.items() if isinstance(value, Tensor)}
    vars(result).update(
        {name: value for name, value in settings.items() if not isinstance(value, Tensor | nn.Module)}
    )
    if tables or module._non_persistent_buffers_set:
        unsaved = module._non_persistent_buffers_set
        result._buffers = {name: value for name, value in module._buffers.items() if name not in unsaved}
        result._non_persistent_buffers_set = set()
        for name, table in tables.items():
            result.register_buffer(name, table.to(next(module.parameters()).device), persistent=False)
    return result
