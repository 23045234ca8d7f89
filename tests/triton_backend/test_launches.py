"""The launches that an H100 would get."""

import contextlib

import pytest
import torch

from refseg_fast.ops.cases import make_case, variants
from refseg_fast.ops.triton.cards import INTERPRETED
from tests.triton_backend.recording import H100, launches_of, recording

pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter replaces the launcher")


def paper_case(variant):
    rows, channels = (16, 256) if variant == "query_attention" else (1600, 1000)
    return make_case(variant, batch=1, words=20, rows=rows, channels=channels, dtype=torch.bfloat16)


@pytest.mark.parametrize("variant", variants("triton"))
def test_no_batch_length_or_image_size_compiles_again(variant, monkeypatch):
    # Only the look-up in the cache is on trial.
    monkeypatch.setattr("triton.runtime.JITFunction._do_compile", lambda self, key, *_: keys[-1].add(key))
    keys = []
    for batch, words, rows in [(2, 5, 7), (1, 1, 1), (16, 16, 16), (3, 33, 64), (1, 64, 48)]:
        keys.append(set())
        mask = torch.ones(batch, words, dtype=torch.bool)
        for launch in launches_of(
            make_case(variant, batch=batch, words=words, rows=rows, channels=24, word_mask=mask)
        ):
            launch.compile(H100._replace(capability=89))
    assert keys[0]
    assert all(found == keys[0] for found in keys)


@pytest.mark.parametrize(
    ("variant", "count"),
    [
        ("query_attention", 2),
        ("propagate", 2),
        ("gather", 6),
        ("distribute", 3),
        ("mutan", 3),
        ("conv_lstm_cell", 6),
    ],
)
def test_launches_at_the_papers_sizes(variant, count):
    case = paper_case(variant)
    launches = launches_of(case)
    assert len(launches) == count
    # No copy was made, although 1000 is not a multiple of 16.
    assert case.inputs[1].data_ptr() in [tensor.data_ptr() for tensor in launches[0].tensors]


@pytest.mark.parametrize(
    "variant", ["gather", "distribute", "distribute_normalized", "mutan", "conv_lstm_cell"]
)
def test_batch_1_fills_the_chip(variant):
    launches = launches_of(paper_case(variant))
    over_pixels = [
        launch
        for launch in launches
        if max(t.numel() for t in launch.tensors) == 1600 * 1000 or variant in ("mutan", "conv_lstm_cell")
    ]
    assert over_pixels
    assert all(launch.programs >= 0.75 * H100.processors for launch in over_pixels)


def test_launches_are_made_on_the_tensors_device(monkeypatch):
    case, counts = make_case("gather", batch=1, words=2, rows=3, channels=4), []
    grads = case.random_grads()

    @contextlib.contextmanager
    def guard(index):
        assert index == case.inputs[0].get_device()
        before = len(launches)
        yield
        counts.append(len(launches) - before)

    with recording() as launches, monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device", guard)
        case.run("triton", grads)
    assert counts == [2, 4]


def test_tf32_only_when_allowed():
    case = make_case("distribute", batch=1, words=2, rows=3, channels=4)
    before = torch.get_float32_matmul_precision()
    try:
        for setting, precision in [("highest", "ieee"), ("high", "tf32"), ("highest", "ieee")]:
            torch.set_float32_matmul_precision(setting)
            assert launches_of(case)[0].arguments[-1].precision == precision
    finally:
        torch.set_float32_matmul_precision(before)
