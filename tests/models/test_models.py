import dataclasses
import subprocess
import sys

import pytest
import torch

from refseg_fast import ops
from refseg_fast.models import Expressions, build_model, model_preset
from refseg_fast.models.vlt import transformer
from refseg_fast.training.objective import build_optimizer, summed_loss
from refseg_fast.training.recipe import Recipe
from tests.parity import assert_matches_reference

TOKENS = torch.tensor([[2, 3, 0, 0, 0], [4, 1, 5, 6, 7], [8, 0, 0, 0, 0], [9, 2, 4, 0, 0]])
PARENTS = torch.tensor([[1, 1, -1, -1, -1], [1, 2, 2, 2, 3], [0, -1, -1, -1, -1], [2, 2, 2, -1, -1]])
# Each image twice, so that batch-norm statistics are the same with one image per expression.
IMAGE_INDEX = torch.tensor([0, 1, 1, 0])


def has(part):
    return lambda names: any(part in name for name in names)


def lacks(part):
    return lambda names: not has(part)(names)


# Each with what must then hold of the parameters' names, where it changes them.
ABLATIONS = [
    ("vlt", {"queries": "words"}, lacks("query_generation")),
    ("vlt", {"queries": "learned"}, has("learned_queries")),
    ("vlt", {"num_queries": 1}, None),
    ("vlt", {"balance": False}, lacks("query_balance")),
    ("vlt", {"attention": False}, lambda names: has("convolutions.6")(names) and lacks("coder.0")(names)),
    ("vlt", {"maps": "linear"}, has("response_maps")),
    ("lscm", {"context": False}, lacks("context")),
    ("lscm", {"fusion": "concat"}, lacks("vision_heads")),
    ("lscm", {"levels": 1}, lacks("levels.1")),
    ("lscm", {"level_fusion": "concat"}, has("level_fusion.mix.weight")),
    ("lscm", {"level_fusion": "gated"}, has("level_fusion.gates.3")),
    ("lscm", {"graph_layers": 0}, lacks("updates")),
    ("lscm", {"graph_layers": 4}, has("updates.3")),
    ("lscm", {"graph_layers": "adaptive"}, has("updates.4")),
    ("lscm", {"alpha": 1.0}, None),
    ("lscm", {"output_features": "vision"}, None),
    ("lscm", {"unit_variance": False, "output_features": "vision"}, None),
]
VARIANTS = [("vlt", {}), ("lscm", {}), *(ablation[:2] for ablation in ABLATIONS)]


def tiny(name, **changes):
    config = model_preset(name, "tiny")
    config.image_size, config.text.max_words = 32, 5
    config.head = dataclasses.replace(config.head, **changes)
    torch.manual_seed(0)
    return build_model(config, 10)


def images(size=32):
    return torch.randint(
        256, (2, 3, size, size), generator=torch.Generator().manual_seed(0), dtype=torch.uint8
    )


@pytest.mark.parametrize(("name", "changes"), VARIANTS, ids=str)
def test_rewrites_are_exact(name, changes):
    assert_matches_reference(
        tiny(name, **changes).double(), images(), TOKENS, PARENTS, IMAGE_INDEX, tolerance=1e-9
    )


@pytest.mark.parametrize(("name", "changes"), VARIANTS, ids=str)
def test_kernels_match_the_reference(name, changes):
    # In eval mode, where float32 rounding is not magnified by the statistics of a few values.
    model = tiny(name, **changes).eval()
    for head in getattr(model, "level_heads", []):
        head.requires_grad_(False)
    with ops.use_backend("cpu"):
        assert_matches_reference(model, images(), TOKENS, PARENTS, IMAGE_INDEX, tolerance=2e-3)


@pytest.mark.parametrize(("name", "changes"), VARIANTS, ids=str)
def test_a_result_depends_on_neither_batch_nor_padding(name, changes):
    model = tiny(name, **changes)
    for _ in range(20):  # Fresh running statistics would leave the logits all but constant.
        model.backbone(images())
    together = model.eval()(images(), TOKENS, PARENTS, IMAGE_INDEX)
    alone = model(images()[:1], TOKENS[:1, :2], PARENTS[:1, :2], IMAGE_INDEX[:1])
    torch.testing.assert_close(alone[0], together[0], rtol=1e-4, atol=1e-5)
    assert not torch.equal(together[0], together[3])


@pytest.mark.parametrize(("name", "changes", "holds"), ABLATIONS, ids=[str(a[:2]) for a in ABLATIONS])
def test_an_ablation_changes_its_part_and_trains(name, changes, holds):
    base, model = tiny(name), tiny(name, **changes)
    inputs = (images(), TOKENS, PARENTS, IMAGE_INDEX)
    if holds:
        assert holds(model.state_dict()) and not holds(base.state_dict())
    assert not torch.equal(model(*inputs)[:, 0], base(*inputs)[:, 0])

    recipe, losses = Recipe(learning_rate=1e-3), []
    optimizer, masks = build_optimizer(model, recipe), torch.zeros(4, 32, 32)
    masks[:, :10] = 255
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(summed_loss(model(*inputs), masks, recipe))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("name", ["vlt", "lscm"])
def test_paper_presets_have_the_papers_shapes(name):
    config = model_preset(name, "paper")
    with torch.device("meta"):
        # Once transformers has built a network, `torch.linspace` can ignore the default device.
        model = build_model(config, 10).train().to("meta")
        features = model.image_stage(model.backbone(torch.empty(2, 3, config.image_size, config.image_size)))
        expressions = Expressions(*(t.to("meta") for t in (TOKENS, PARENTS, IMAGE_INDEX)))
        logits = model.expression_stage(features, model.text(expressions.tokens), expressions)
    if name == "vlt":
        assert (logits.mask.shape, logits.auxiliary) == ((4, 1, 104, 104), None)
    else:
        assert (logits.mask.shape, logits.auxiliary.shape) == ((4, 1, 40, 40), (4, 4, 40, 40))
    assert not model.backbone.network.training
    assert not any(parameter.requires_grad for parameter in model.backbone.parameters())


@pytest.mark.parametrize(("name", "encoder", "layer"), [("vlt", "lstm", "lstm"), ("lscm", "gru", "leftward")])
def test_text_encoders_can_be_exchanged(name, encoder, layer):
    config = model_preset(name, "tiny")
    config.image_size, config.text.encoder = 32, encoder
    model = build_model(config, 10).double()
    assert hasattr(model.text, layer)
    assert_matches_reference(model, images(), TOKENS, PARENTS, IMAGE_INDEX, tolerance=1e-9)


def test_exported_models_run_without_this_package(tmp_path):
    traced, expected = (images(), TOKENS, PARENTS, IMAGE_INDEX), {}
    inputs = (images()[:1], TOKENS[1:, :3], PARENTS[1:, :3], IMAGE_INDEX[1:] * 0)
    any_size = torch.export.Dim.DYNAMIC
    shapes = ({0: any_size}, (any_size, any_size), (any_size, any_size), (any_size,))
    for name in ("vlt", "lscm"):
        model = tiny(name).eval()
        expected[name] = model(*inputs).detach()
        torch.export.save(torch.export.export(model, traced, dynamic_shapes=shapes), tmp_path / f"{name}.pt2")
    torch.save((inputs, expected), tmp_path / "io.pt")
    code = """
import sys, torch
inputs, expected = torch.load("io.pt")
for name in expected:
    found = torch.export.load(name + ".pt2").module()(*inputs)
    torch.testing.assert_close(found, expected[name], rtol=1e-4, atol=1e-4)
assert "refseg_fast" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_transformer_drops_its_share_and_keeps_the_mean(dtype):
    layer, rows = torch.nn.Dropout(0.1), torch.ones(7, 331, 101, dtype=dtype, requires_grad=True)
    torch.manual_seed(0)
    dropped = transformer._dropout(layer, rows)
    torch.testing.assert_close(dropped.unique(), torch.tensor([0, 1 / 0.9], dtype=dtype))
    # Each random number decides four values.
    shares = (dropped.flatten()[:-1] == 0).view(-1, 4).float().mean(0)
    torch.testing.assert_close(shares, torch.full([4], 0.1), rtol=0, atol=0.005)
    assert torch.equal(torch.autograd.grad(dropped.sum(), rows)[0], dropped)
    assert transformer._dropout(layer.eval(), rows) is rows
    assert transformer._dropout(torch.nn.Identity(), rows) is rows
