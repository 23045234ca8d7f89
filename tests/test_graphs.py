"""When a function is captured and replayed, with a stand-in for the graph. tests/gpu has the real ones."""

import pytest
import torch

import refseg_fast
from refseg_fast import graphs
from refseg_fast.data.shapes import ShapeScene
from refseg_fast.inference.replay import RepeatedLogits, padded_count
from refseg_fast.models import VLT


def test_a_shape_is_captured_when_it_returns_and_results_are_kept_apart(pretended_graphs):
    replayed, results = pretended_graphs(lambda values: values * 2), []
    for number in range(4):
        assert replayed.is_captured([torch.ones(2)]) == (number > 1)
        results.append(replayed(torch.full((2,), number)))
    assert [result[0].item() for result in results] == [0, 2, 4, 6]


def test_a_failed_capture_is_said_once_and_never_tried_again(pretended_graphs, monkeypatch, capsys):
    monkeypatch.setattr(graphs.Replayed, "_capture", lambda *_: 1 / 0)
    replayed = pretended_graphs(lambda values: values * 2)
    assert [replayed(torch.ones(size)).sum() for size in (1, 1, 2, 2, 1)] == [2, 2, 4, 4, 2]
    assert capsys.readouterr().err == "note: this runs without CUDA graphs, and so slower: division by zero\n"


def test_only_a_class_that_says_so_is_captured(trained, monkeypatch):
    model, gpu = refseg_fast.load(trained["vlt"], "cpu").model, torch.device("cuda")
    assert graphs.wants_graphs(model, gpu) and not graphs.wants_graphs(model, torch.device("cpu"))
    with monkeypatch.context() as patch:
        patch.setenv("REFSEG_FAST_GRAPHS", "0")
        assert not graphs.wants_graphs(model, gpu)
    model.__class__ = type("Own", (VLT,), {})
    assert not graphs.wants_graphs(model, gpu)


@pytest.mark.parametrize(
    ("change", "stays"),
    [
        (lambda model: model.head.bias.data.add_(1), True),
        (lambda model: setattr(model.head.bias, "data", model.head.bias.data + 1), False),
        (lambda model: setattr(model.head, "bias", torch.nn.Parameter(torch.ones(1))), False),
        (lambda model: setattr(model, "head", torch.nn.Conv2d(16, 1, 1)), False),
        (lambda model: setattr(model.levels[0].context, "alpha", 0.9), False),
        (lambda model: model.head.register_forward_hook(lambda *_: None), False),
        (lambda model: model.train(), False),
    ],
)
def test_prediction_drops_its_graphs_when_the_model_changes(trained, pretended_graphs, change, stays):
    segmenter = refseg_fast.load(trained["lscm"], "cpu")
    repeated = RepeatedLogits(segmenter.model)
    _, *inputs = segmenter._inputs(ShapeScene("val", 0).image(), segmenter.read("red circle"))
    for _ in range(2):
        repeated(*inputs)
    assert repeated.replayed.graphs
    change(segmenter.model)
    repeated(*inputs)
    assert bool(repeated.replayed.graphs) == stays


def test_five_counts_of_phrases_serve_all():
    assert sorted({padded_count(count) for count in range(1, 17)}) == [1, 2, 4, 8, 16]
    assert all(padded_count(count) >= count for count in range(1, 40))
