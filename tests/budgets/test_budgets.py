"""What a training step may cost on a GPU, against the reference at one expression an image."""

import collections
import functools
import sys

import pytest
import torch

from refseg_fast.data.datasets import DataConfig, open_split
from refseg_fast.data.sampling import TrainingPlan
from tests.launch import parse_config

pytest.importorskip("triton")
from tests.budgets import counting

counted = functools.cache(counting.counted)
needs_cuda_build = pytest.mark.skipif(
    sys.platform != "linux" or torch.version.cuda is None,
    reason="autograd needs a CUDA build for cuda tensors",
)


@needs_cuda_build
@pytest.mark.parametrize(
    ("name", "images", "quantity", "most"),
    [
        ("lscm", 1, "launches", 0.5),
        ("lscm", 4, "bytes", 0.55),
        ("lscm", 1, "activations", 0.55),
        ("lscm", 4, "activations", 0.55),
        ("vlt", 32, "launches", 0.75),
        ("vlt", 32, "bytes", 0.7),
    ],
)
def test_share_of_the_reference(name, images, quantity, most):
    counts = counted(name, images)
    assert 0.2 < counts["ours"][quantity] / counts["reference"][quantity] <= most


@needs_cuda_build
@pytest.mark.parametrize(("name", "images"), [("lscm", 1), ("vlt", 32)])
def test_the_host_never_waits_and_the_banner_is_true(name, images):
    counts = counted(name, images)
    assert counts["ours"]["waits"] == 0
    assert counts["announced"].items() <= counts["ours"]["backends"].items()
    assert not counts["reference"]["backends"]


@needs_cuda_build
@pytest.mark.parametrize("name", ["vlt", "lscm"])
def test_base_is_within_its_budgets_and_never_waits(name):
    pytest.importorskip("transformers")
    counts = counted(name, 12, "base")
    for quantity, most in {"launches": 0.85, "bytes": 1.0, "activations": 0.95}.items():
        assert 0.2 < counts["ours"][quantity] / counts["reference"][quantity] <= most
    assert counts["ours"]["waits"] == 0
    assert counts["announced"].items() <= counts["ours"]["backends"].items()


@needs_cuda_build
def test_a_kernel_counts_as_all_of_its_launches():
    launches = counted("lscm", 1)["ours"]["launches by operator"]
    # Seven steps of three passes each way, and four levels of two launches forward and four backward.
    assert (launches["conv_lstm_cell"], launches["conv_lstm_cell_backward"]) == (21, 21)
    assert (launches["gather"], launches["gather_backward"]) == (8, 16)


@pytest.mark.parametrize(
    ("model", "preset"), [("vlt", "small"), ("vlt", "base"), ("vlt", "paper"), ("lscm", "paper")]
)
def test_a_few_graphs_serve_a_run_on_the_sample(shared_data, pretended_graphs, model, preset):
    recipe = parse_config(["--model", model, "--preset", preset]).recipe
    split = open_split(DataConfig(data=str(shared_data / "refer"), dataset="refcoco"), "train", "rules")
    plan = TrainingPlan(split, recipe.batch_size, recipe.expressions_per_image, recipe.one_per_object, 0)
    replayed, steps = pretended_graphs(lambda images, _: images), collections.Counter()
    for batch in plan.micro_batches(range(max(recipe.epochs, 1) * plan.steps_per_epoch)):
        inputs = torch.empty(len(batch.groups)), torch.empty(sum(len(g.expressions) for g in batch.groups))
        replayed(*inputs)
        steps[replayed.is_captured(inputs)] += 1
    assert len(replayed.graphs) <= 8
    assert steps[True] > 0.9 * steps.total(), steps
