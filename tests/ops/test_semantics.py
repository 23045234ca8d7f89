"""What is particular to each operator, and the formula itself against independent statements of it."""

import mmap
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from refseg_fast import ops
from refseg_fast.ops.cases import make_case, relative_error
from refseg_fast.reference import ops as reference
from tests.variants import WORD_VARIANTS


@pytest.mark.parametrize("variant", WORD_VARIANTS)
def test_formula_is_the_papers(variant):
    mask = torch.tensor([[1, 1, 0, 1, 0], [1, 1, 1, 1, 1]], dtype=torch.bool)
    case = make_case(variant, batch=2, words=5, rows=9, channels=6, word_mask=mask, dtype=torch.float64)
    rows = mask if variant == "propagate" else ...
    for ours, literal in zip(case.forward(), case.forward(reference), strict=True):
        torch.testing.assert_close(ours[rows], literal[rows], rtol=0, atol=1e-13)


def test_query_attention_with_heads_is_sdpa(target):
    mask = torch.tensor([[1, 1, 0, 1, 0], [0, 1, 1, 1, 1]], dtype=torch.bool)
    case = make_case(
        "query_attention",
        batch=2,
        heads=3,
        words=5,
        rows=70,
        channels=12,
        word_mask=mask,
        device=target.device,
    ).map(lambda t: t.transpose(1, 2).contiguous().transpose(1, 2))
    assert relative_error(case, target.backend) <= 1
    with ops.use_backend(target.backend):
        output, _ = case.forward()
    expected = F.scaled_dot_product_attention(*case.inputs, case.options["word_mask"][:, None, None])
    torch.testing.assert_close(output, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("root", [1, -1, 2**32])
def test_tree_weights_by_hand(target, root):
    # 0 → 1 ← 2 ← 3, and a tree of one word. Equal scores give every pair a fifth.
    parents = torch.tensor([[1, root, 1, 2, 4]], device=target.device)
    same = torch.ones(1, 5, 3, device=target.device)
    with ops.use_backend(target.backend):
        adjacency = ops.tree_adjacency(same, same, parents, alpha=0.25)
    expected = torch.full((5, 5), 0.25)
    expected[[0, 1, 1, 2, 2, 3], [1, 0, 2, 1, 3, 2]] = 1
    torch.testing.assert_close(adjacency[0].cpu(), expected / 5)


@pytest.mark.parametrize("alpha", [0.0, 1.0])
def test_propagate_at_the_ends_of_alpha(target, alpha):
    case = make_case("propagate", batch=2, words=6, rows=1, channels=10, device=target.device)
    case.inputs[3] = case.inputs[3].int()
    case.options |= {"alpha": alpha, "scale": 0.2}
    assert relative_error(case, target.backend) <= 1


def test_tree_adjacency_gradients(target):
    case = make_case("propagate", batch=2, words=6, rows=1, channels=10, device=target.device)
    case.operator = "tree_adjacency"
    del case.inputs[2]
    assert relative_error(case, target.backend) <= 1


def test_gather_attention_stays_float32(target, dtype):
    case = make_case("gather", batch=1, words=2, rows=9, channels=4, dtype=dtype, device=target.device)
    with ops.use_backend(target.backend):
        nodes, attention = case.forward()
    assert (nodes.dtype, attention.dtype) == (dtype, torch.float32)
    torch.testing.assert_close(attention.sum(-1).cpu(), torch.ones(1, 2))


def test_long_bfloat16_sentences_go_to_the_faster_library(monkeypatch):
    inputs = torch.ones(2, 30, 1600), torch.ones(2, 30, 256, dtype=torch.bfloat16)
    words, weight = (torch.ones(*shape, 256, dtype=torch.bfloat16) for shape in [(8, 20), (256,)])
    for held_to, has, expected in [
        ("AVX512", [], ["cpu", "cpu"]),
        ("AVX2", ["avx512_bf16", "amx_bf16"], ["cpu", "cpu"]),
        ("AVX512", ["avx512_bf16"], ["cpu", "torch"]),
        ("AVX512", ["avx512_bf16", "amx_bf16"], ["torch", "torch"]),
    ]:
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda held_to=held_to: held_to)
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda has=has: dict.fromkeys(has, True))
        assert [
            ops.backend_for("distribute", *inputs),
            ops.backend_for("word_linear", words, weight),
        ] == expected
    assert ops.backend_for("distribute", *inputs, normalize=True) == "cpu"
    assert ops.backend_for("distribute", *inputs, word_mask=(torch.arange(30) < 4).expand(2, -1)) == "cpu"
    with ops.use_backend("cpu"):
        assert ops.backend_for("distribute", *inputs) == "cpu"


def test_a_lone_word_s_attention_has_no_gradient_through_the_norm(target, dtype):
    """The gradient is divided by the pixel's tiny norm, so any rounding left along the pixel would show."""
    sizes = {"batch": 2, "words": 1, "rows": 40, "channels": 200}
    case = make_case("distribute_normalized", **sizes, dtype=dtype, device=target.device)
    case.inputs[0] /= 40
    grad_attention = case.run(target.backend, case.random_grads())[1]
    # Each of the two terms that cancel is about 1 / attention. A bfloat16 rounding leaves 0.004 of it.
    assert (grad_attention * case.inputs[0]).abs().max() < 1e-4


def test_distribute_below_the_smallest_norm(target):
    case = make_case("distribute_normalized", batch=2, words=3, rows=9, channels=20, device=target.device)
    case.inputs[0][:, :, 2] = 0
    case.inputs[0][:, :, 5] = 1e-9
    assert relative_error(case, target.backend) <= 1


def test_distribute_with_nodes_that_nearly_cancel(target):
    case = make_case("distribute_normalized", batch=1, words=2, rows=9, channels=40, device=target.device)
    attention, nodes = case.inputs
    attention[:] = 0.5
    nodes[0, 1] = -nodes[0, 0] + 1e-4 * nodes[0, 1]
    with ops.use_backend(target.backend):
        (pixels,) = case.forward()
    torch.testing.assert_close(pixels[0, 0], F.normalize(nodes[0].double().sum(0), dim=0).float())


@pytest.mark.parametrize("threads", [1, 3, 16])
@pytest.mark.parametrize("variant", WORD_VARIANTS)
def test_any_number_of_cpu_threads(variant, cpu_target, threads):
    mask = torch.arange(30) % 3 != torch.tensor([[0], [3]])
    case = make_case(variant, batch=2, words=30, rows=500, channels=150, word_mask=mask)
    grads, before = case.random_grads(), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert relative_error(case, "cpu", grads) <= 1
        torch.testing.assert_close(case.run("cpu", grads), case.run("cpu", grads), rtol=0, atol=0)
    finally:
        torch.set_num_threads(before)


@pytest.mark.skipif(not Path("/proc").exists(), reason="needs memory that is taken only when it is touched")
@pytest.mark.parametrize("variant", WORD_VARIANTS)
def test_cpu_offsets_past_32_bits(variant):
    case = make_case(variant, batch=3, words=3, rows=5, channels=8, dtype=torch.bfloat16)
    grads, near = case.random_grads(), case.inputs[1]
    expected = case.run("cpu", grads)
    # Only the touched pages of this storage take memory.
    storage = torch.frombuffer(mmap.mmap(-1, 2**32 + 4096), dtype=torch.bfloat16)
    case.inputs[1] = storage.as_strided(near.shape, (2**30 + 8, *near.stride()[1:])).copy_(near)
    torch.testing.assert_close(case.run("cpu", grads), expected, rtol=0, atol=0)
