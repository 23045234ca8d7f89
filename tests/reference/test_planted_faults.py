"""The parity tests can fail: each fault is planted in the fast code alone, and must be noticed."""

import pytest
import torch

from refseg_fast import nn, ops
from refseg_fast.reference import twin
from tests.models.test_models import IMAGE_INDEX, PARENTS, TOKENS, images, tiny
from tests.parity import assert_matches_reference, make_sensitive


def zero_the_positions(model, patch):
    (positions,) = (buffer for name, buffer in model.named_buffers() if name.endswith("positions"))
    positions.zero_()


def drop_a_residual(model, patch):
    attention = model.decoder[-1].memory_attention
    forward = type(attention).forward

    def cancelling_the_residual(self, targets, *others, **options):
        attended = forward(self, targets, *others, **options)
        return attended - targets if self is attention else attended

    patch.setattr(type(attention), "forward", cancelling_the_residual)


def drop_the_balance(model, patch):
    forward = nn.QueryBalance.forward

    def unbalanced(self, queries, responses, *, return_confidence=False):
        balanced, confidence = forward(self, queries, responses, return_confidence=True)
        responses = responses + 0 * balanced  # Its parameters stay in the graph, so only values can differ.
        return (responses, confidence) if return_confidence else responses

    patch.setattr(nn.QueryBalance, "forward", unbalanced)


def swap_two_gates(model, patch):
    conv_lstm_cell = ops.conv_lstm_cell

    def swapped(gates, *others, **options):
        j, i, f, o = gates.chunk(4, -1)
        return conv_lstm_cell(torch.cat([j, f, i, o], -1), *others, **options)

    patch.setattr(ops, "conv_lstm_cell", swapped)


def transpose_the_adjacency(model, patch):
    """The tree's weights are symmetric (Eq. 6). The softmax (Eq. 5) is not, nor is their product."""
    propagate = ops.propagate

    def transposed(queries, keys, nodes, parents, **options):
        adjacency = propagate(queries, keys, nodes, parents, **options)[1].mT
        return adjacency @ nodes + nodes, adjacency

    patch.setattr(ops, "propagate", transposed)


def forget_the_tree(model, patch):
    propagate = ops.propagate

    def without_edges(queries, keys, nodes, parents, **options):
        return propagate(queries, keys, nodes, torch.full_like(parents, -1), **options)

    patch.setattr(ops, "propagate", without_edges)


FAULTS = {
    zero_the_positions: "vlt",
    drop_a_residual: "vlt",
    drop_the_balance: "vlt",
    swap_two_gates: "lscm",
    transpose_the_adjacency: "lscm",
    forget_the_tree: "lscm",
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 2e-3)], ids=str)
@pytest.mark.parametrize("plant", FAULTS)
def test_parity_notices(plant, dtype, tolerance, monkeypatch):
    model, inputs = tiny(FAULTS[plant]).to(dtype), (images(), TOKENS, PARENTS, IMAGE_INDEX)
    assert_matches_reference(model, *inputs, tolerance=tolerance)
    plant(model, monkeypatch)
    with pytest.raises(AssertionError, match="not close"):
        assert_matches_reference(model, *inputs, tolerance=tolerance)


@pytest.mark.parametrize("form", [lambda module: module, twin], ids=["fast", "reference"])
def test_reversing_the_trees_edges_is_no_fault(form):
    torch.manual_seed(0)
    module, inputs = nn.LinguisticContext(8, 8), (torch.randn(1, 8, 4, 4), torch.randn(1, 4, 8))
    chain, reversed_chain, star = torch.tensor([[[-1, 0, 1, 2]], [[1, 2, 3, -1]], [[-1, 0, 0, 0]]])
    make_sensitive(module, *inputs, chain)
    module = form(module)
    torch.testing.assert_close(module(*inputs, reversed_chain), module(*inputs, chain))
    assert not torch.allclose(module(*inputs, star), module(*inputs, chain), atol=1e-3)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("name", "softmaxes"), [("vlt", 7), ("lscm", 8)])
def test_every_softmax_matters_in_a_parity_test(name, softmaxes, training, monkeypatch):
    model, inputs = tiny(name).train(training), (images(), TOKENS, PARENTS, IMAGE_INDEX)
    make_sensitive(model, *inputs)
    softmax, peaks = torch.Tensor.softmax, []

    def recording(scores, dim):
        weights = softmax(scores, dim)
        peaks.append(weights[1].amax(-1).mean() * weights.shape[-1])  # Sentence 1 has no padding.
        return weights

    def attention(queries, keys, values, attn_mask):
        return recording(queries @ keys.mT / queries.shape[-1] ** 0.5, -1) @ values

    monkeypatch.setattr(torch.Tensor, "softmax", recording)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    twin(model)(*inputs)
    assert len(peaks) == softmaxes
    assert min(peaks) > 1.5, "a uniform softmax gives 1"
