"""Compares a fast module or model with its reference twin."""

import torch

from refseg_fast.reference import twin


def outputs_and_gradients(module, arguments, options):
    leaves = [t for t in torch.utils._pytree.tree_leaves(arguments) if t.requires_grad]
    leaves += [parameter for parameter in module.parameters() if parameter.requires_grad]
    output = module(*arguments, **options)
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    return [output, *torch.autograd.grad(output, leaves, grad)]


def assert_matches_reference(module, *arguments, tolerance, **options):
    """Each tensor agrees to `tolerance` times its largest value."""
    reference = twin(module)
    assert [id(p) for p in reference.parameters()] == [id(p) for p in module.parameters()]
    assert reference.state_dict().keys() == module.state_dict().keys()
    ours, theirs = (outputs_and_gradients(m, arguments, options) for m in (module, reference))
    # A gradient that a later norm cancels is rounding alone.
    floor = 1e-3 * max(t.abs().max().item() for t in theirs[1:])
    for found, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(
            found, expected, rtol=0, atol=tolerance * max(expected.abs().max().item(), floor)
        )
