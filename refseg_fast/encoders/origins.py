"""Where a pretrained encoder came from. A checkpoint holds that in place of weights that have not changed."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from refseg_fast.encoders.sources import (
    FROM_A_FOLDER,
    Source,
    Tower,
    absolute_name,
    public_name,
    weights_digest,
)
from refseg_fast.errors import InputError
from refseg_fast.settings import user_path

FOLDERS_VARIABLE = "REFSEG_FAST_ENCODERS"
Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Origin:
    name: str
    """On the hub, or `folder:NAME`."""
    tower: Tower
    description: dict[str, Any]
    """All that it takes to build the network, its weights aside."""
    revision: str | None = None
    """The hub's commit."""
    digest: str | None = None
    """Of the source's weights. None if the network's are not those."""
    is_random: bool = False
    """Whether it was built with random weights, and so has nothing to forget."""
    folders: Sequence[Path] = ()
    """Where it may lie on this machine. This and the checksum are not stored."""
    checksum: Sequence[int] = ()

    def stored(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("folders", "checksum")}


_known: ContextVar[Sequence[Origin]] = ContextVar("known_origins", default=())


@contextlib.contextmanager
def rebuilding(origins: Iterable[Origin]) -> Iterator[None]:
    """Within it, an encoder of one of these names is built again: without weights, if it has no digest."""
    token = _known.set(list(origins))
    try:
        yield
    finally:
        _known.reset(token)


def is_rebuilding() -> bool:
    return bool(_known.get())


def known_origin(name: str, tower: Tower) -> Origin | None:
    return next((o for o in _known.get() if (o.name, o.tower) == (public_name(name), tower)), None)


def open_encoder(
    name: str, tower: Tower, describe: Callable[[Source], dict[str, Any]], *, with_weights: bool = True
) -> tuple[Origin, Weights | None]:
    name = absolute_name(name, "an encoder")
    if known := known_origin(name, tower):
        return _find_weights(known) if known.digest else (known, None)
    source = Source(name)
    origin = Origin(public_name(name), tower, describe(source), source.revision)
    if not with_weights:
        return dataclasses.replace(origin, is_random=True), None
    weights, folders = source.weights(tower), [source.folder] if source.folder else []
    return dataclasses.replace(origin, digest=weights_digest(weights), folders=folders), weights


def _find_weights(origin: Origin) -> tuple[Origin, Weights]:
    """The digest decides, so a folder may have any name, and may stand in for the hub."""
    variable = os.environ.get(FOLDERS_VARIABLE, "").split(os.pathsep)
    given = [user_path(entry, FOLDERS_VARIABLE).absolute() for entry in variable if entry]
    folders = sorted([*given, *origin.folders], key=lambda folder: public_name(str(folder)) != origin.name)
    sources = [Source(str(folder)) for folder in folders if folder.is_dir()]
    if not origin.name.startswith(FROM_A_FOLDER):
        # A mirror may have the newest commit alone.
        sources += [Source(origin.name, origin.revision), Source(origin.name)]
    problems = []
    for source in sources:
        try:
            weights = source.weights(origin.tower)
        except InputError as error:
            problems.append(str(error).partition(": ")[0])
            continue
        if weights_digest(weights) == origin.digest:
            return dataclasses.replace(origin, folders=[source.folder] if source.folder else []), weights
        problems.append(f"{source.name} holds other weights")
    found = f" ({'; '.join(dict.fromkeys(problems))})" if problems else ""
    connect = "check the connection, or " if "could not download" in found else ""
    raise InputError(
        f"cannot find the {origin.tower} encoder that this model was trained with, {origin.name}{found}: "
        f"{connect}set {FOLDERS_VARIABLE} to a folder that holds it"
    )


def mark(network: nn.Module, origin: Origin) -> None:
    """Call it once the network has its weights."""
    vars(network)["origin"] = dataclasses.replace(
        origin, checksum=_checksum(network) if origin.digest else ()
    )


def pretrained_networks(model: nn.Module) -> dict[str, nn.Module]:
    return {
        name: part for name, part in model.named_modules() if isinstance(vars(part).get("origin"), Origin)
    }


def source_folders(model: nn.Module) -> list[Path]:
    return [
        folder
        for network in pretrained_networks(model).values()
        for folder in vars(network)["origin"].folders
    ]


def learned_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Those that were pretrained."""
    networks = [part for part in pretrained_networks(model).values() if not vars(part)["origin"].is_random]
    return [parameter for network in networks for parameter in network.parameters()]


def current_origins(model: nn.Module) -> dict[str, Origin]:
    """By each network's name in the model. One that trains, or was changed in any way, has no digest."""
    origins = {}
    for name, network in pretrained_networks(model).items():
        origin: Origin = vars(network)["origin"]
        trains = any(parameter.requires_grad for parameter in network.parameters())
        if origin.digest and (trains or _checksum(network) != origin.checksum):
            origin = dataclasses.replace(origin, digest=None, folders=())
        origins[name] = origin
    by_name = {(origin.name, origin.tower): origin.stored() for origin in origins.values()}
    for origin in origins.values():
        if by_name[origin.name, origin.tower] != origin.stored():
            raise InputError(
                f"two different encoders are named {origin.name}: give each a folder of its own name"
            )
    return origins


def _checksum(network: nn.Module) -> list[int]:
    """Whole numbers add up to the same on any device and in any layout."""
    bits = (tensor.float().view(torch.int32) for tensor in network.state_dict().values())
    # torch would first copy each to 64 bits. In 32, doubling a layer could wrap around to the same sum.
    return [int(each.numpy(force=True).sum(dtype="int64")) for each in bits]
