import types

import numpy as np
import pytest
import torch
from accelerate import Accelerator

from refseg_fast.data.batches import TrainingBatches
from refseg_fast.data.sampling import Group, MicroBatch
from refseg_fast.models import model_preset
from refseg_fast.text import parsers
from refseg_fast.text.tokenizer import Tokenizer
from refseg_fast.text.vocabulary import WordVocabulary
from refseg_fast.training.objective import summed_loss
from refseg_fast.training.recipe import Recipe
from refseg_fast.training.step import TrainingStep
from tests.scenes import DrawnScene, DrawnSplit, box, phrase


def logits_of(*shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_()


def square(*edges):
    return torch.from_numpy(box(*edges, size=(16, 16)) * 255)[None]


def test_the_loss_is_that_of_the_counted_pixels():
    logits, mask, ignored = logits_of(1, 1, 16, 16), square(2, 2, 8, 8), square(0, 10, 16, 16)
    found = summed_loss(logits, mask, Recipe(dice=2), ignored)
    p, t = logits[0, 0, :, :10].sigmoid(), mask[0, :, :10] / 255
    entropy = -(t * p.log() + (1 - t) * (1 - p).log()).sum() / 256
    dice = 1 - (2 * (p * t).sum() + 1) / (p.sum() + t.sum() + 1)
    assert found.item() == pytest.approx((entropy + 2 * dice).item())
    found.backward()
    assert not logits.grad[..., 10:].any() and logits.grad[..., :10].all()


def test_a_partly_ignored_pixel_is_judged_by_the_rest_of_it():
    logits, recipe = logits_of(1, 1, 1, 1), Recipe(loss_stride=16)
    found = summed_loss(logits, square(0, 0, 16, 4), recipe, square(0, 4, 16, 16))
    assert found.item() == pytest.approx(-logits.sigmoid().log().item() / 4)


@pytest.mark.parametrize("stride", [1, 4])
def test_ignoring_nothing_changes_nothing_and_ignoring_all_leaves_nothing(stride):
    logits, mask = logits_of(1, 3, 16 // stride, 16 // stride).float(), square(1, 2, 8, 9)
    recipe = Recipe(dice=1, loss_stride=stride)
    assert summed_loss(logits, mask, recipe, mask * 0) == summed_loss(logits, mask, recipe)
    assert summed_loss(logits, mask * 0, recipe, square(0, 0, 16, 16)) == 0


def test_with_no_target_only_an_empty_answer_has_no_loss():
    def loss(answer):
        return summed_loss(torch.where(answer > 0, 20.0, -20.0)[:, None], answer * 0, Recipe(dice=1)).item()

    assert loss(square(0, 0, 0, 0)) < 1e-5 and 0.5 < loss(square(0, 0, 1, 1)) < loss(square(0, 0, 4, 4))


def batches_of(**options):
    masks = [box(0, 0, 32, 24), box(0, 24, 32, 48)]
    phrases = [phrase("a", "left", 0), phrase("b", "right", 1)]
    split = DrawnSplit([DrawnScene("scene", phrases, masks, {0: box(0, 12, 32, 36)})], ignores_pixels=True)
    return TrainingBatches(
        split, Tokenizer(parsers.RULES, WordVocabulary(["left", "right"]), 4), 48, **options
    )


def test_batches_carry_ignored_pixels_only_where_they_must():
    both, plain = MicroBatch([Group(0, [0, 1])]), MicroBatch([Group(0, [1])])
    batch = batches_of()[both]
    assert np.array_equal(batch.ignored[0], box(8, 12, 40, 36, (48, 48)) * 255) and not batch.ignored[1].any()
    assert np.array_equal(batch.masks[0], box(8, 0, 40, 12, (48, 48)) * 255)
    assert batches_of()[plain].ignored is None
    assert batches_of(full_width=True)[plain].ignored.shape == (1, 48, 48)


def test_ignored_pixels_are_zoomed_and_mirrored_with_their_mask():
    sides = set()
    for seed in range(6):
        batch = batches_of(augment=True)[MicroBatch([Group(0, [0], (seed,))])]
        mask, ignored = (torch.nonzero(t[0] > 128)[:, 1] for t in (batch.masks, batch.ignored))
        assert (ignored[:, None] - mask).abs().min() in (1, 2)
        sides.add("left" if mask.max() < ignored.min() else "right")
    assert sides == {"left", "right"}


class Constant(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = torch.nn.Parameter(torch.zeros(1, 1, 48, 48))

    def forward(self, images, tokens, *_):
        return self.logits.expand(len(tokens), -1, -1, -1)


def test_a_step_leaves_ignored_pixels_alone():
    model = Constant()
    config = types.SimpleNamespace(recipe=Recipe(dice=1), run=types.SimpleNamespace(seed=0, compile=False))
    config.model = model_preset("vlt", "tiny")
    step = TrainingStep(config, Accelerator(cpu=True), model, torch.optim.SGD(model.parameters()), passes=1)
    batch = batches_of()[MicroBatch([Group(0, [0])])]
    step(0, 1.0, iter([batch]))
    assert torch.equal(model.logits[0] == 0, batch.ignored == 255)
