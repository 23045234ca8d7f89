"""Ignored pixels count on a GPU as they do on a CPU."""

import pytest
import torch

import refseg_fast
from refseg_fast.scoring.scores import pixel_counts
from refseg_fast.training.objective import summed_loss
from refseg_fast.training.recipe import Recipe
from tests.scenes import answer, box, general_samples


def test_counts():
    mask = torch.from_numpy(box(0, 0, 10, 15) != 0).cuda()
    assert pixel_counts(mask, box(0, 0, 20, 10), box(0, 8, 32, 20)).tolist() == [80, 160, 80]


def test_a_function_may_answer_on_the_gpu():
    found = refseg_fast.score(lambda *given: torch.from_numpy(answer(*given)).cuda(), general_samples())
    assert found == refseg_fast.score(answer, general_samples())


def test_the_loss_is_the_same():
    torch.manual_seed(0)
    logits, (masks, ignored) = torch.randn(3, 2, 8, 8), torch.randint(128, (2, 3, 16, 16), dtype=torch.uint8)
    masks[0] = 0
    recipe = Recipe(dice=1, loss_stride=2)
    found = summed_loss(logits.cuda(), masks.cuda(), recipe, ignored.cuda())
    assert found.item() == pytest.approx(summed_loss(logits, masks, recipe, ignored).item(), rel=1e-5)
