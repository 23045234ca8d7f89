import copy
import pickle
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from refseg_fast import nn, ops
from refseg_fast.nn.linguistic_context import tree_levels
from refseg_fast.reference import twin
from tests.parity import assert_matches_reference, outputs_and_gradients

C = 12


def text(batch, words):
    mask = torch.arange(words) < (torch.arange(batch)[:, None] * 2 + 2)
    return torch.randn(batch, words, C) * 3, (torch.arange(words) - 1).repeat(batch, 1), mask


def context_call(batch, words):
    features, parents, mask = text(batch, words)
    return (torch.randn(batch, C, 5, 6) * 2, features, parents), {"word_mask": mask}


def query_call(batch, words):
    features, _, mask = text(batch, words)
    return (torch.randn(batch, C, 5, 6), features), {"word_mask": mask}


MODULES = {
    "context": (lambda: nn.LinguisticContext(C, C), context_call),
    "context_normalized": (lambda: nn.LinguisticContext(C, C, normalize=True), context_call),
    "context_projected": (lambda: nn.LinguisticContext(C, C, layers=0, out_channels=7), context_call),
    "context_folded": (lambda: nn.LinguisticContext(C, C, 0.3, 2, True, 7), context_call),
    "context_adaptive": (lambda: nn.LinguisticContext(C, C, layers=4, adaptive=True), context_call),
    "query_generation": (lambda: nn.QueryGeneration(C, (5, 6), 9), query_call),
    "query_balance": (
        lambda: nn.QueryBalance(C),
        lambda b, t: ((torch.randn(b, t, C), torch.randn(b, t, C)), {}),
    ),
    "mutan": (
        lambda: nn.MutanFusion(C, 7, 10),
        lambda b, t: ((torch.randn(b, C, 5, 6), torch.randn(b, 7)), {}),
    ),
    "dual_path": (
        lambda: nn.DualPathFusion(C),
        lambda b, t: (([torch.randn(b, C, 5, 6) for _ in range(3)],), {}),
    ),
    "mask_decoder": (lambda: nn.MaskDecoder(C, 8), lambda b, t: ((torch.randn(b, C, 5, 6),), {})),
}


class Example:
    def __init__(self, name):
        torch.manual_seed(0)
        build, self._call = MODULES[name]
        self.module = build()
        with torch.no_grad():
            for parameter in self.module.parameters():
                parameter += 0.2 * torch.randn_like(parameter)

    def call(self, batch=3, words=5, change=lambda t: t):
        arguments, options = self._call(batch, words)

        def prepared(t):
            return change(t).requires_grad_() if t.is_floating_point() else t

        return torch.utils._pytree.tree_map(prepared, arguments), options


@pytest.fixture(params=MODULES)
def example(request):
    return Example(request.param)


def test_rewrites_are_exact(example):
    arguments, options = example.call(change=torch.Tensor.double)
    assert_matches_reference(example.module.double(), *arguments, tolerance=1e-11, **options)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_kernels_match_the_reference(example, layout):
    arguments, options = example.call(
        change=lambda t: t.contiguous(memory_format=layout) if t.dim() == 4 else t
    )
    assert_matches_reference(example.module, *arguments, tolerance=1e-4, **options)


@pytest.mark.parametrize("name", ["context_folded", "context_adaptive", "query_generation"])
def test_nan_in_padding_reaches_nothing(name):
    example = Example(name)
    arguments, options = example.call()
    clean = outputs_and_gradients(example.module, arguments, options)
    arguments[1].data[~options["word_mask"]] = torch.nan
    options["word_mask"] = options["word_mask"].long()
    torch.testing.assert_close(
        outputs_and_gradients(example.module, arguments, options), clean, rtol=0, atol=0
    )


@pytest.mark.parametrize("name", ["query_generation", "mutan"])
def test_image_index_shares_images(name):
    example = Example(name)
    (vision, words), options = example.call()
    options["image_index"] = torch.tensor([1, 0, 1])
    assert_matches_reference(example.module.eval(), vision[:2], words, tolerance=1e-4, **options)


@pytest.mark.parametrize("half", [False, True])
def test_folded_norm_survives_nodes_that_nearly_cancel(half):
    torch.manual_seed(0)
    module = nn.LinguisticContext(C, C, normalize=True, out_channels=7)
    nodes = torch.randn(1, 2, C).bfloat16().float()
    nodes[0, 1] = -nodes[0, 0]
    attention = torch.tensor([[[0.5, 0.9], [0.5005, 0.1]]])
    pixels = torch.nn.functional.normalize(attention.double().mT @ nodes.double(), dim=2)
    with torch.autocast("cpu", torch.bfloat16, enabled=half):
        found = module._distribute(attention, nodes.bfloat16() if half else nodes, None)
    torch.testing.assert_close(
        found.double(), pixels @ module.output.weight.double().T, rtol=0, atol=5e-3 if half else 5e-4
    )


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_recomputing_leaves_the_running_statistics_alone(backend):
    example = Example("mask_decoder")
    (maps,), _ = example.call()
    reference = twin(copy.deepcopy(example.module))
    reference(maps)
    with ops.use_backend(backend):
        loss = example.module(maps).square().sum()
    first, second = (torch.autograd.grad(loss, maps, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second)
    torch.testing.assert_close(example.module.state_dict(), reference.state_dict())


def test_tree_levels():
    parents = torch.tensor([[0, 0, 0, 0], [1, 2, -1, 0], [1, 2, -1, 0], [1, 0, 1, 0]])
    mask = torch.tensor([[1, 1, 1, 1], [1, 1, 1, 1], [1, 1, 1, 0], [1, 1, 1, 1]])
    assert tree_levels(parents, mask, 6).tolist() == [2, 4, 3, 6]


def test_autocast(example):
    arguments, options = example.call()
    exact = example.module(*arguments, **options)
    with torch.autocast("cpu", torch.bfloat16):
        found, *gradients = outputs_and_gradients(example.module, arguments, options)
    assert (found - exact).norm() < 0.1 * exact.norm()
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_compiles_whole_and_once(example):
    torch._dynamo.reset()
    compiled = torch.compile(example.module, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch, words in [(4, 11), (2, 3), (5, 20)]:
            arguments, options = example.call(batch, words)
            expected = outputs_and_gradients(example.module, arguments, options)
            torch.testing.assert_close(
                outputs_and_gradients(compiled, arguments, options), expected, rtol=1e-3, atol=1e-3
            )


def test_compiles_whole_under_autocast():
    torch._dynamo.reset()
    example = Example("context_folded")
    arguments, options = example.call()
    with torch.autocast("cpu", torch.bfloat16):
        compiled = torch.compile(example.module, backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(compiled(*arguments, **options), example.module(*arguments, **options))


def test_exports_as_plain_torch_for_any_batch_and_length(example):
    arguments, options = example.call(batch=3, words=9)
    shapes, sizes = torch.export.ShapesCollection(), {3: torch.export.Dim("B"), 9: torch.export.Dim("T")}
    for tensor in torch.utils._pytree.tree_leaves((arguments, options)):
        shapes[tensor] = {axis: sizes[size] for axis, size in enumerate(tensor.shape) if size in sizes}
    exported = torch.export.export(example.module.eval(), arguments, options, dynamic_shapes=shapes)
    assert "refseg_fast" not in exported.graph_module.code
    for arguments, options in (example.call(1, 1), example.call(4, 6)):
        found, expected = (module(*arguments, **options) for module in (exported.module(), example.module))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_activation_checkpointing(example):
    class Checkpointed(torch.nn.Sequential):
        def forward(self, *arguments, **options):
            return checkpoint(self[0], *arguments, use_reentrant=False, **options)

    arguments, options = example.call()
    expected = outputs_and_gradients(example.module, arguments, options)
    torch.testing.assert_close(
        outputs_and_gradients(Checkpointed(example.module), arguments, options), expected
    )


def test_distributed_data_parallel(example, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    arguments, options = example.call()
    example.module(*arguments, **options).square().sum().backward()
    expected = [parameter.grad.clone() for parameter in example.module.parameters()]
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(example.module)
        for _ in range(2):  # An unused parameter shows on the second step.
            wrapped.zero_grad()
            wrapped(*arguments, **options).square().sum().backward()
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close([parameter.grad for parameter in example.module.parameters()], expected)


def test_copies_and_inference_mode(example):
    arguments, options = example.call()
    expected = example.module.eval()(*arguments, **options)
    for module in (copy.deepcopy(example.module), pickle.loads(pickle.dumps(example.module))):
        with torch.inference_mode():
            torch.testing.assert_close(module(*arguments, **options), expected)


def test_meta_device(example):
    arguments, options = example.call()
    expected = example.module(*arguments, **options)
    arguments, options = torch.utils._pytree.tree_map(lambda t: t.to("meta"), (arguments, options))
    assert example.module.to("meta")(*arguments, **options).shape == expected.shape


def test_empty_batch(example):
    full = example.module(*(call := example.call())[0], **call[1])
    output, *gradients = outputs_and_gradients(example.module, *example.call(batch=0))
    assert output.shape == (0, *full.shape[1:])
    assert not any(gradient.any() for gradient in gradients)


def test_attention_on_request():
    example = Example("context")
    arguments, options = example.call()
    ours, theirs = (
        m(*arguments, **options, return_attention=True) for m in (example.module, twin(example.module))
    )
    torch.testing.assert_close(ours[1], theirs[1])
    torch.testing.assert_close(ours[2][options["word_mask"]], theirs[2][options["word_mask"]])
    assert ours[1].max() > 0.5, "the softmax must matter for these tests to mean anything"


def test_wrong_sizes_are_explained():
    with pytest.raises(ValueError, match=r"built for \[C,H,W\] = \(12, 4, 4\)"):
        nn.QueryGeneration(C, 4)(torch.ones(1, C, 5, 5), torch.ones(1, 2, C))
    with pytest.raises(ValueError, match=r"expects features \[B,12,H,W\]"):
        nn.LinguisticContext(C, C)(torch.ones(1, 30, C), torch.ones(1, 2, C), torch.zeros(1, 2).long())


def test_import_brings_nothing_heavy():
    code = "import sys, torch; old = set(sys.modules); import refseg_fast.nn; print(*set(sys.modules) - old)"
    added = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    foreign = {name.split(".")[0] for name in added if "refseg_fast" not in name} - sys.stdlib_module_names
    assert "refseg_fast.nn" in added
    assert not foreign
