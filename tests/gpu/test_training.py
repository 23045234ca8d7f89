import copy

import pytest
import torch

from refseg_fast import ops
from refseg_fast.data.batches import TrainingBatches
from refseg_fast.data.sampling import Group, MicroBatch
from refseg_fast.data.shapes import shapes_split
from refseg_fast.models import build_model, model_preset
from refseg_fast.reference import twin
from refseg_fast.text.tokenizer import Tokenizer
from refseg_fast.text.vocabulary import WordVocabulary
from refseg_fast.training.objective import summed_loss
from refseg_fast.training.recipe import Recipe


def losses_of_both(name, backend, device):
    """With as many expressions on each image, batch-norm statistics are the reference's too."""
    split, config = shapes_split("val"), model_preset(name, "tiny")
    vocabulary = WordVocabulary(split.words)
    batches = TrainingBatches(split, Tokenizer("rules", vocabulary, 20), config.image_size)
    batch = batches[MicroBatch([Group(image, [0, 1, 2]) for image in range(4)])]
    images, masks, *expressions = (
        tensor.to(device) for tensor in (batch.images, batch.masks, *batch.expressions)
    )
    torch.manual_seed(0)
    fast = build_model(config, len(vocabulary)).to(device)
    histories = []
    for model in (twin(copy.deepcopy(fast)), fast):
        optimizer, losses = torch.optim.SGD(model.parameters(), 1e-3), []
        for _ in range(5):
            optimizer.zero_grad()
            with ops.use_backend(backend):
                losses.append(summed_loss(model(images, *expressions), masks, Recipe()))
            losses[-1].backward()
            optimizer.step()
        histories.append(torch.stack(losses).detach())
    return histories


@pytest.mark.parametrize("name", ["vlt", "lscm"])
def test_training_follows_the_reference(gpu_backend, name):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected, found = losses_of_both(name, gpu_backend, "cuda")
    assert expected[-1] < 0.98 * expected[0]
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=0)
