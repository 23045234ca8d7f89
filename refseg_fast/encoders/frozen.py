"""Runs an image network in eval mode with each batch norm, its shortcut and its activation as one kernel.

On a CPU, the convolution before them is part of that kernel.
Only the order of the layers is kept from call to call. Weights are read where they lie, so none go stale.
"""

import copy
import functools
import operator
import weakref
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, fx, nn

from refseg_fast._torch_private import has_hooks
from refseg_fast.nn.conv_block import frozen_block, frozen_norm, fuses, has_norm_kernel
from refseg_fast.nn.layers import call
from refseg_fast.ops.inputs import follow_autocast

_Forward = Callable[[nn.Module, Tensor], Any]
# For each network: its modules' classes when it was traced, and its fused forward if it has one.
_traced: weakref.WeakKeyDictionary[nn.Module, tuple[list[type], _Forward | None]] = (
    weakref.WeakKeyDictionary()
)


def run_frozen(network: nn.Module, images: Tensor) -> Any:
    """`network(images)`. A network that is hooked, training or cannot be traced is simply called."""
    modules = list(network.modules())
    if any(module.training or has_hooks(module) or "forward" in vars(module) for module in modules):
        return network(images)
    classes = [type(module) for module in modules]
    if network not in _traced or _traced[network][0] != classes:
        _traced[network] = classes, _fused_forward(network)
    forward = _traced[network][1]
    return network(images) if forward is None else forward(network, images)


def _fused_forward(network: nn.Module) -> _Forward | None:
    try:
        graph = _trace(network)
    except Exception:  # Its forward looks at a tensor's values or size, or uses weights outside a layer.
        return None
    layers = {
        node: network.get_submodule(str(node.target)) for node in graph.nodes if node.op == "call_module"
    }
    for node, layer in layers.items():
        if type(layer) is nn.Identity:
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)
    for node, layer in layers.items():
        if _is_norm(layer):
            _fuse_norm(graph, node, layers)
    for node in list(graph.nodes):
        if type(layers.get(node)) is nn.Conv2d:
            _replace(graph, [node], call, node, *node.args)
    # The generated code finds each layer by its name, in the module that it is given.
    return type(fx.GraphModule(network, graph)).forward


class _Tracer(fx.proxy.GraphAppendingTracer):
    def create_arg(self, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            raise TypeError("a weight that is used outside a layer would be kept in the graph")
        return super().create_arg(argument)


def _trace(network: nn.Module) -> fx.Graph:
    """Not `fx.symbolic_trace`, which patches every module of every thread while it runs."""
    tracer = _Tracer(fx.Graph())
    shared = {id(tensor): tensor for tensor in (*network.parameters(), *network.buffers())}
    recorder = copy.deepcopy(network, shared)

    def record(name: str, *arguments: Any, **options: Any) -> fx.Proxy:
        return tracer.create_proxy("call_module", name, arguments, options)

    for name, layer in recorder.named_modules():
        if isinstance(layer, nn.Conv2d | nn.BatchNorm2d) or not any(True for _ in layer.children()):
            layer.forward = functools.partial(record, name)
    results = recorder(fx.Proxy(tracer.graph.placeholder("images"), tracer))
    tracer.graph.output([result.node for result in results])
    return tracer.graph


def _is_norm(layer: Any) -> bool:
    """torch's batch norm, or timm's, which carries its activation."""
    if type(layer).__name__ == "BatchNormAct2d" and type(layer).__module__.startswith("timm."):
        known = type(layer.drop) is nn.Identity and _slope(layer.act) is not None
    else:
        known = type(layer) is nn.BatchNorm2d
    return known and layer.affine and layer.track_running_stats


def _slope(activation: Any) -> float | None:
    if type(activation) is nn.LeakyReLU:
        return activation.negative_slope
    return {nn.ReLU: 0.0, nn.Identity: 1.0}.get(type(activation))


def _own_slope(norm: Any) -> float | None:
    return 1.0 if type(norm) is nn.BatchNorm2d else _slope(norm.act)


def _fuse_norm(graph: fx.Graph, norm: fx.Node, layers: dict[fx.Node, nn.Module]) -> None:
    def only_user(node: fx.Node) -> Any:
        return next(iter(node.users)) if len(node.users) == 1 else None

    chain, shortcut, activation = [norm], None, None
    # Moved down to the end of its chain, the norm must still find its input as it was.
    if only_user(norm.all_input_nodes[0]):
        user = only_user(norm)
        if user and user.target is operator.add and len(user.all_input_nodes) == 2:
            chain.append(user)
            (shortcut,) = (node for node in user.all_input_nodes if node is not norm)
            user = only_user(user)
        if _own_slope(layers[norm]) == 1 and user in layers and _slope(layers[user]) is not None:
            chain.append(activation := user)
    source = norm.all_input_nodes[0]
    # The same holds for the convolution.
    takes_conv = (
        type(layers.get(source)) is nn.Conv2d
        and only_user(source)
        and (only_user(source.all_input_nodes[0]) or all(a.next is b for a, b in pairwise([source, *chain])))
    )
    with graph.inserting_before(chain[-1]):
        conv = graph.get_attr(str(source.target)) if takes_conv else None
        activation = activation and graph.get_attr(activation.target)
    if takes_conv:
        _replace(graph, [source, *chain], _conv_chain, norm, conv, *source.args, shortcut, activation)
    else:
        _replace(graph, chain, _norm_chain, norm, source, shortcut, activation)


def _replace(graph: fx.Graph, chain: list[fx.Node], function: Any, layer: fx.Node, *arguments: Any) -> None:
    with graph.inserting_before(chain[-1]):
        fused = graph.call_function(function, (graph.get_attr(str(layer.target)), *arguments))
    chain[-1].replace_all_uses_with(fused)
    for node in reversed(chain):
        graph.erase_node(node)


def _conv_chain(norm: Any, conv: Any, image: Tensor, shortcut: Any, activation: nn.Module | None) -> Tensor:
    """`_norm_chain` of `conv(image)`."""
    if fuses(conv, image):
        (image,) = follow_autocast(image)
        stride, (batch, _, height, width) = conv.stride[0], image.shape
        shape = (batch, conv.out_channels, (height - 1) // stride + 1, (width - 1) // stride + 1)
        if _can_add(shortcut, shape, image.dtype):
            return frozen_block(
                conv, norm, image, _chain_slope(norm, activation), shortcut, activation is None
            )
    return _norm_chain(norm, call(conv, image), shortcut, activation)


def _can_add(shortcut: Any, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    return shortcut is None or (
        torch.is_tensor(shortcut) and (shortcut.shape, shortcut.dtype) == (shape, dtype)
    )


def _chain_slope(norm: Any, activation: nn.Module | None) -> Any:
    return _own_slope(norm) if activation is None else _slope(activation)


def _norm_chain(norm: Any, image: Tensor, shortcut: Any, activation: nn.Module | None) -> Tensor:
    """`activation(norm(image) + shortcut)`, where either may be None."""
    if has_norm_kernel(norm, image) and _can_add(shortcut, image.shape, image.dtype):
        return frozen_norm(norm, image, _chain_slope(norm, activation), shortcut, activation is None)
    total = norm(image) if shortcut is None else norm(image) + shortcut
    return total if activation is None else activation(total)
