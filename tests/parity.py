"""Compares a fast module or model with its reference twin."""

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from refseg_fast.reference import twin

# Each softmax's scores are proportional to the output of the last of these layers to have run.
QUERY_LAYERS = ("vision_projection", "word_queries", "node_queries", "queries")
# A standard deviation of the scores at which a softmax is far from both uniform and one-hot.
SCORE_SPREAD = 1.5


def outputs_and_gradients(module, arguments, options):
    leaves = [t for t in torch.utils._pytree.tree_leaves(arguments) if t.requires_grad]
    leaves += [parameter for parameter in module.parameters() if parameter.requires_grad]
    output = module(*arguments, **options)
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    return [output, *torch.autograd.grad(output, leaves, grad)]


def assert_agree(ours, theirs, tolerance):
    """Of an output and its gradients, each tensor agrees to `tolerance` times its largest value."""
    # A gradient that a later norm cancels is rounding alone.
    floor = 1e-3 * max((t.abs().max().item() for t in theirs[1:]), default=0)
    for index, (found, expected) in enumerate(zip(ours, theirs, strict=True)):
        scale = max(expected.abs().max().item(), floor if index else 0)
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * scale)


def assert_matches_reference(module, *arguments, tolerance, **options):
    """Compares outputs and gradients, after `make_sensitive` has changed the module's weights."""
    make_sensitive(module, *arguments, **options)
    reference = twin(module)
    assert [id(p) for p in reference.parameters()] == [id(p) for p in module.parameters()]
    assert reference.state_dict().keys() == module.state_dict().keys()
    assert_agree(*(outputs_and_gradients(m, arguments, options) for m in (module, reference)), tolerance)


@torch.no_grad()
def make_sensitive(module, *arguments, **options):
    """Fresh weights hide faults: attention is all but uniform, gains are alike and peepholes are zero."""
    generator = torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        if parameter.numel() > 1 and parameter.min() == parameter.max():
            parameter += 0.2 * torch.randn(parameter.shape, generator=generator).to(parameter)
    _settle_batch_norms(module, arguments, options)

    reference, sharpen = twin(module), _SharpenSoftmaxes()
    handles = [
        layer.register_forward_pre_hook(lambda layer, _: setattr(sharpen, "query_layer", layer))
        for name, layer in reference.named_modules()
        if name.rpartition(".")[2] in QUERY_LAYERS
    ]
    with sharpen:
        reference(*arguments, **options)
    for handle in handles:
        handle.remove()


def _settle_batch_norms(module, arguments, options):
    """With fresh running statistics, the signal fades from layer to layer in eval mode."""
    reference = twin(module)
    for norm in reference.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.training, norm.momentum = True, 1.0
    reference(*arguments, **options)


class _SharpenSoftmaxes(TorchFunctionMode):
    """Scales up the query layer of each softmax that is too flat, as the forward pass reaches it."""

    query_layer = None

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if self.query_layer is None:  # In a pretrained encoder.
            pass
        elif function is torch.Tensor.softmax:
            args = (args[0] * self.scale_for(args[0]), *args[1:])
        elif function is F.scaled_dot_product_attention:
            queries, keys = args[:2]
            args = (queries * self.scale_for(queries @ keys.mT / queries.shape[-1] ** 0.5), *args[1:])
        return function(*args, **(kwargs or {}))

    def scale_for(self, scores):
        scores = torch.where(scores.isfinite(), scores, torch.nan)
        spread = (scores - scores.nanmean(-1, keepdim=True)).square().nanmean().sqrt().item()
        scale = SCORE_SPREAD / spread if 0 < spread < SCORE_SPREAD else 1
        for parameter in self.query_layer.parameters():
            parameter *= scale
        return scale
