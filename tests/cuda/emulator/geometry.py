"""What the shared tests do not reach: many warps, packed loads, sums beyond shared memory, the limits."""

import pytest
import torch

from refseg_fast import ops
from refseg_fast.ops.cases import make_case, relative_error
from refseg_fast.ops.cuda import MAX_CHANNELS, MAX_WORDS
from refseg_fast.ops.registry import BACKENDS
from tests.variants import WORD_VARIANTS

H100_MULTIPROCESSORS = 132
LIBRARY = BACKENDS["cuda"].library

each_variant = pytest.mark.parametrize("variant", WORD_VARIANTS)
each_dtype = pytest.mark.parametrize("dtype", BACKENDS["cuda"].dtypes, ids=str)


def launches(case):
    """The blocks of each launch, forward and then backward."""
    LIBRARY.take_launches()
    with ops.use_backend("cuda"):
        results = case.map(torch.Tensor.requires_grad_).forward()
    forward = LIBRARY.take_launches()
    torch.autograd.backward(results, [torch.ones_like(result) for result in results])
    return [[int(blocks) for blocks in text.split()] for text in (forward, LIBRARY.take_launches())]


@each_variant
@each_dtype
@pytest.mark.parametrize("multiprocessors", [1, H100_MULTIPROCESSORS])
def test_the_papers_width(variant, dtype, multiprocessors, emulate):
    emulate(multiprocessors=multiprocessors)
    mask = torch.arange(20) % torch.tensor([[7], [2]]) != 0
    case = make_case(variant, batch=2, words=20, rows=19, channels=1000, word_mask=mask, dtype=dtype)
    assert relative_error(case, "cuda") <= 1


@each_variant
@each_dtype
def test_channels_first(variant, dtype):
    case = make_case(variant, batch=2, words=8, rows=20, channels=134, dtype=dtype)
    case = case.map(lambda t: t.mT.contiguous().mT)
    assert relative_error(case, "cuda", [g.mT.contiguous().mT for g in case.random_grads()]) <= 1


@each_variant
def test_many_chunks(variant, emulate):
    emulate(multiprocessors=H100_MULTIPROCESSORS)
    assert relative_error(make_case(variant, batch=1, words=3, rows=1100, channels=8), "cuda") <= 1


@pytest.mark.parametrize(("channels", "value_channels"), [(12, 600), (600, 12)])
def test_keys_and_values_share_the_shared_memory(channels, value_channels):
    sizes = {"channels": channels, "value_channels": value_channels}
    assert relative_error(make_case("query_attention", batch=1, words=24, rows=70, **sizes), "cuda") <= 1


def test_the_most_queries_of_any_model():
    assert relative_error(make_case("query_attention", batch=1, words=3, rows=14400, channels=8), "cuda") <= 1


@each_variant
def test_at_the_limits(variant):
    assert (
        relative_error(make_case(variant, batch=1, words=MAX_WORDS, rows=9, channels=MAX_CHANNELS), "cuda")
        <= 1
    )


@each_variant
@pytest.mark.parametrize(("size", "limit"), [("words", MAX_WORDS), ("channels", MAX_CHANNELS)])
def test_past_the_limits(variant, size, limit, monkeypatch):
    case = make_case(variant, **{"batch": 1, "words": 2, "rows": 3, "channels": 4, size: limit + 1})
    with ops.use_backend("cuda"):
        with pytest.raises(ops.BackendError, match=f"at most {limit} {size}"):
            case.forward()
        monkeypatch.setattr(BACKENDS["cuda"], "refusal", lambda *_: None)
        with pytest.raises(RuntimeError, match="too many words or channels"):
            case.forward()


@pytest.mark.parametrize("variant", ["query_attention", "propagate"])
def test_values_past_the_limit(variant):
    case = make_case(variant, batch=1, words=2, rows=3, channels=4, value_channels=MAX_CHANNELS + 1)
    with ops.use_backend("cuda"), pytest.raises(ops.BackendError, match="channels"):
        case.forward()


@pytest.mark.parametrize(("variant", "words"), [("query_attention", 20), ("propagate", MAX_WORDS)])
def test_word_attention_is_one_launch_each_way(variant, words, emulate):
    emulate(multiprocessors=H100_MULTIPROCESSORS)
    forward, backward = launches(make_case(variant, batch=1, words=words, rows=64, channels=8))
    assert (len(forward), len(backward)) == (1, 1)


@pytest.mark.parametrize(("variant", "counts"), [("gather", (2, 3)), ("distribute_normalized", (1, 2))])
def test_one_image_fills_the_chip(variant, counts, emulate):
    emulate(multiprocessors=H100_MULTIPROCESSORS)
    forward, backward = launches(make_case(variant, batch=1, words=1, rows=1600, channels=1000))
    assert (len(forward), len(backward)) == counts
    assert min(forward[0], backward[-2]) >= H100_MULTIPROCESSORS


def test_a_failed_launch_raises(emulate):
    emulate(missing_shared_bytes=-(2**20))  # More than any card grants.
    with ops.use_backend("cuda"), pytest.raises(RuntimeError, match="too much shared memory"):
        make_case("gather", batch=1, words=2, rows=3, channels=4).forward()
