"""What only a real GPU can show about the operators. tests/ops covers their values."""

import pytest
import torch

from refseg_fast import ops
from refseg_fast.ops.cases import make_case, relative_error, trial_case, variants
from tests.variants import WORD_VARIANTS

each_variant = pytest.mark.parametrize("variant", WORD_VARIANTS)


def sample_case(variant, device="cuda", lengths=(9, 2, 12), **more):
    mask = torch.arange(12) < torch.tensor(lengths)[:, None]
    return make_case(
        variant, batch=3, words=12, rows=300, channels=200, word_mask=mask, device=device, **more
    )


def tensors(case):
    return [*case.inputs, case.options["word_mask"]]


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def needs_free_memory(gibibytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


def skip_unless_supported(dtype):
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has no bfloat16 arithmetic")


@each_variant
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("batch", [1, 32])
def test_the_papers_sizes(variant, gpu_backend, dtype, batch):
    skip_unless_supported(dtype)
    mask = torch.arange(20) < 20 - torch.arange(batch)[:, None] % 20
    sizes = (
        {"rows": 16, "channels": 256} if variant == "query_attention" else {"rows": 1600, "channels": 1000}
    )
    case = make_case(variant, batch=batch, words=20, **sizes, word_mask=mask, dtype=dtype, device="cuda")
    assert relative_error(case, gpu_backend) <= 1


@pytest.mark.parametrize("variant", [name for name in variants("triton") if name not in WORD_VARIANTS])
@pytest.mark.parametrize("batch", [1, 5])
def test_the_other_kernels_at_the_papers_sizes(variant, batch):
    skip_unless_supported(torch.bfloat16)
    shape = variants()[variant].typical_shape._replace(batch=batch)
    assert (
        relative_error(make_case(variant, **shape._asdict(), dtype=torch.bfloat16, device="cuda"), "triton")
        <= 1
    )


@each_variant
def test_runs_on_the_current_stream(variant, gpu_backend):
    source, case = sample_case(variant), sample_case(variant, seed=1)
    grads = source.random_grads()
    expected = source.run(gpu_backend, grads)
    with torch.cuda.stream(torch.cuda.Stream()):
        case.run(gpu_backend, grads)  # A stream's first allocations may synchronise.
        torch.cuda.synchronize()
        # The right inputs arrive late, so a launch on any other stream would read the wrong ones.
        torch.cuda._sleep(200_000_000)
        for target, tensor in zip(case.inputs, source.inputs, strict=True):
            target.copy_(tensor)
        found = case.run(gpu_backend, grads)
    torch.cuda.synchronize()
    assert_identical(found, expected)


@each_variant
def test_runs_on_the_tensors_device(variant, gpu_backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0):
        assert relative_error(sample_case(variant, "cuda:1"), gpu_backend) <= 1
        assert torch.cuda.current_device() == 0


@each_variant
def test_a_graph_replays_with_other_values_and_lengths(variant, gpu_backend):
    case, other = sample_case(variant), sample_case(variant, lengths=(1, 12, 0), seed=1)
    grads = case.random_grads()
    expected = other.run(gpu_backend, grads)  # Also the warm-up that a capture needs.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = case.run(gpu_backend, grads)
    for target, tensor in zip(tensors(case), tensors(other), strict=True):
        target.copy_(tensor)
    for _ in range(2):
        graph.replay()
        assert_identical(found, expected)


@each_variant
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_follows_autocast(variant, gpu_backend, dtype):
    skip_unless_supported(dtype)
    case = sample_case(variant)
    cast = case.map(lambda t: t.to(dtype))
    if "distribute" in variant:
        cast.inputs[0] = case.inputs[0]
    grads = cast.random_grads()
    with torch.autocast("cuda", dtype=dtype):
        found = case.run(gpu_backend, grads)
    assert found[0].dtype == dtype
    assert_identical([t.float() for t in found], [t.float() for t in cast.run(gpu_backend, grads)])


@each_variant
def test_tensors_past_two_to_the_31_elements(variant, gpu_backend):
    """Copies of one sample, then another that lies wholly past element 2³¹."""
    needs_free_memory(40)
    rows = 16 if variant in ("query_attention", "propagate") else 2048
    pair = make_case(variant, batch=2, words=16, rows=rows, channels=256, dtype=torch.float16, device="cuda")
    index = torch.zeros(2**31 // (rows * 256) + 1, dtype=torch.long, device="cuda")
    index[-1] = 1
    grads = pair.random_grads()
    expected = pair.run("torch", grads)
    pair.inputs = [t[index] for t in pair.inputs]
    found = pair.run(gpu_backend, [g[index] for g in grads])
    assert max(t.numel() for t in found) > 2**31
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours[-2:], theirs, rtol=0, atol=0.01 * theirs.abs().max().item())


@pytest.mark.parametrize("variant", variants("triton"))
def test_the_default_is_a_kernel(variant):
    case = trial_case(variant, torch.float16, "cuda")
    assert ops.backend_for(case.operator, *case.inputs) in ("cuda", "triton")
