"""The launcher as it runs on an H100, with the compiled kernels replaced by a record of their launches."""

import contextlib
import functools
import types

import pytest
import torch

from refseg_fast.ops.cases import make_case
from refseg_fast.ops.registry import BACKENDS
from refseg_fast.ops.triton import launch
from refseg_fast.ops.triton.cards import Card
from tests.variants import WORD_VARIANTS

H100 = Card(capability=90, processors=132, shared_memory=227 * 1024)
STREAM = 1234


def check_argument(annotation, value, dtype):
    """What the compiler was promised must be true of every launch."""
    if hasattr(annotation, "_fields"):
        for field, member in zip(annotation.__annotations__.values(), value, strict=True):
            check_argument(field, member, dtype)
        return
    name, *aligned = annotation.__metadata__
    pointees = {"*element": dtype, "*fp32": torch.float32, "*u8": torch.bool, "*i64": torch.int64}
    assert value.dtype == pointees[name] if name in pointees else type(value) is (int, float)[name == "fp32"]
    if aligned:
        assert (value.data_ptr() if name in pointees else value * dtype.itemsize) % 16 == 0


@pytest.fixture
def record(monkeypatch):
    record = types.SimpleNamespace(compiled=[], launches=[], guarded=False)

    class Compiled:
        def __init__(self, kernel, capability, dtype, plan):
            self.kernel, self.dtype = kernel, dtype
            record.compiled.append((kernel.name, plan))

        def __getitem__(self, grid):
            return functools.partial(self.launch, grid[0])

        def launch(self, programs, *arguments, stream):
            assert record.guarded
            assert stream == STREAM
            for parameter, value in zip(self.kernel.parameters[:-1], arguments[:-1], strict=True):
                check_argument(parameter.annotation, value, self.dtype)
            record.launches.append((programs, arguments))

    @contextlib.contextmanager
    def guard(index):
        record.guarded = True
        yield
        record.guarded = False

    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(launch, "card_of", lambda index: H100)
    monkeypatch.setattr(launch, "_launcher", functools.cache(launch.Launcher))
    monkeypatch.setattr(launch.Kernel, "compile", lambda *arguments: Compiled(*arguments))
    monkeypatch.setattr(torch.cuda, "device", guard)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: STREAM, raising=False)
    return record


def run_both_ways(case, record):
    """The forward's launches, and the backward's."""
    options = {"propagate": (0.1, 0.3), "distribute": (case.options.get("normalize"),)}
    inputs = (*case.inputs, case.options["word_mask"], *options.get(case.operator, (0.3,)))
    record.launches = forward = []
    results = BACKENDS["triton"].kernel(case.operator)(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    record.launches = backward = []
    needed = results if case.operator == "gather" else ()
    BACKENDS["triton"].kernel(f"{case.operator}_backward")(*results, *needed, *inputs)
    return forward, backward


def paper_case(variant, batch=1):
    rows, channels = (16, 256) if variant == "query_attention" else (1600, 1000)
    return make_case(variant, batch=batch, words=20, rows=rows, channels=channels, dtype=torch.bfloat16)


@pytest.mark.parametrize("variant", WORD_VARIANTS)
def test_no_length_size_or_mask_compiles_again(variant, record):
    run_both_ways(make_case(variant, batch=2, words=5, rows=100, channels=24), record)
    first = list(record.compiled)
    assert first
    for words in range(1, 65):
        mask = torch.ones(1, words, dtype=torch.bool) if words % 2 else None
        case = make_case(variant, batch=1, words=words, rows=words, channels=words, word_mask=mask)
        misaligned = case.map(lambda t: torch.cat([t[..., :1], t], -1)[..., 1:])
        run_both_ways(misaligned if words % 3 else case, record)
    assert record.compiled == first


@pytest.mark.parametrize("variant", WORD_VARIANTS)
def test_launches_at_the_papers_sizes(variant, record):
    case = paper_case(variant)
    forward, backward = run_both_ways(case, record)
    expected = {"gather": (2, 4), "distribute": (1, 2)}.get(case.operator, (1, 1))
    assert (len(forward), len(backward)) == expected
    # No copy was made, although 1000 is not a multiple of 16.
    assert any(getattr(a, "data", None) is case.inputs[1] for a in forward[0][1])


@pytest.mark.parametrize("variant", ["gather", "distribute", "distribute_normalized"])
def test_batch_1_fills_the_chip(variant, record):
    forward, backward = run_both_ways(paper_case(variant), record)
    over_pixels = [forward[0], *(backward[1::2] if variant == "gather" else backward[:1])]
    assert all(programs >= 0.75 * H100.processors for programs, _ in over_pixels)


def test_tf32_only_when_allowed(record):
    case = make_case("distribute", batch=1, words=2, rows=3, channels=4)
    before = torch.get_float32_matmul_precision()
    try:
        for setting, precision in [("highest", "ieee"), ("high", "tf32"), ("highest", "ieee")]:
            torch.set_float32_matmul_precision(setting)
            forward, _ = run_both_ways(case, record)
            assert forward[0][1][-1].precision == precision
    finally:
        torch.set_float32_matmul_precision(before)
