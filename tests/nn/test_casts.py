"""Casting weights together. Only a GPU takes this route, so the CPU is let in by a stand-in for `is_cuda`."""

import types

import pytest
import torch
import torch.nn.functional as F

from refseg_fast.nn.casts import cast_together, cast_weight

ON_GPU = types.SimpleNamespace(is_cuda=True, device=torch.device("cpu"))


@pytest.fixture
def layers():
    torch.manual_seed(0)
    trained, frozen, unused = (torch.nn.Linear(4, 4) for _ in range(3))
    return torch.nn.ModuleList([trained, frozen.requires_grad_(False), unused])


def loss_of(layers):
    rows = torch.ones(2, 4)
    for layer in (layers[0], layers[1], layers[0]):
        rows = F.linear(rows, cast_weight(layer.weight), cast_weight(layer.bias))
    return rows.float().square().sum()


@pytest.mark.parametrize("create_graph", [False, True])
def test_results_and_gradients_are_autocast_s(layers, create_graph):
    leaves = [*layers[0].parameters(), *layers[2].parameters()]
    with torch.autocast("cpu", torch.bfloat16):
        expected = loss_of(layers)
        with cast_together(layers, ON_GPU):
            assert cast_weight(layers[0].weight).dtype == torch.bfloat16
            assert not cast_weight(layers[1].weight).requires_grad
            found = loss_of(layers)
    ours, theirs = (
        (loss, *torch.autograd.grad(loss, leaves, allow_unused=True, create_graph=create_graph))
        for loss in (found, expected)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_nothing_is_cast_outside_autocast_or_after_the_context(layers):
    weight = layers[0].weight
    with torch.autocast("cpu", torch.bfloat16):
        with cast_together(layers, ON_GPU), torch.autocast("cpu", enabled=False):
            assert cast_weight(weight) is weight
        assert cast_weight(weight) is weight
