"""What surrounds the model: loading, and prediction from a file to masks."""

import pytest
import torch
from PIL import Image

from benchmarks import measure
from benchmarks.peers import eager_peer
from benchmarks.photos import photo
from refseg_fast.data.batches import TrainingBatches
from refseg_fast.data.image_files import read_image
from refseg_fast.data.images import place, square_image
from refseg_fast.data.sampling import Group, MicroBatch
from refseg_fast.inference.protocols import to_original
from refseg_fast.models import build_model, model_preset
from refseg_fast.text import parsers
from refseg_fast.text.tokenizer import Tokenizer
from refseg_fast.text.vocabulary import WordVocabulary

SECTION = "Loading and prediction"


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("per_image", [7, 1])
def test_loading(compare, tmp_path, monkeypatch, one_thread, per_image):
    pytest.importorskip("pycocotools")
    from benchmarks.standin import PlainDataset, write_generated
    from refseg_fast.data.datasets import DataConfig, open_split

    monkeypatch.setenv("REFSEG_FAST_CACHE", str(tmp_path / "cache"))
    split = open_split(DataConfig(data=str(write_generated(tmp_path, 4))), "train", parsers.RULES)
    vocabulary, config = WordVocabulary(split.words), model_preset("vlt", "paper")
    ours, plain = (
        TrainingBatches(
            split, Tokenizer(parsers.RULES, vocabulary, config.text.max_words), config.image_size
        ),
        PlainDataset(tmp_path, vocabulary, config.image_size),
    )
    planned = MicroBatch(
        [
            Group(image, list(range(first, first + per_image)))
            for image in range(4)
            for first in range(0, 7, per_image)
        ]
    )
    sides = {
        "ours": lambda: ours[planned],
        "eager": lambda: torch.utils.data.default_collate([plain[i] for i in range(28)]),
    }
    batch, (images, masks, _) = sides["ours"](), sides["eager"]()
    found = [batch.images[batch.expressions.image_index].permute(0, 2, 3, 1), batch.masks]
    measure.assert_agree(found, [images, masks], torch.float32)
    work = f"Loading, {per_image} per image"
    compare(
        SECTION,
        f"{work}, E=28, one thread",
        sides,
        target=3 if per_image == 7 else None,
        headline=per_image == 7 and work,
    )


@pytest.mark.parametrize("phrases", [7, 1])
@pytest.mark.parametrize("name", ["vlt", "lscm"])
def test_prediction(compare, tmp_path, name, phrases):
    pytest.importorskip("timm")
    from refseg_fast.checkpoints import Checkpoint
    from refseg_fast.inference.segmenter import Segmenter

    texts, path = ["the dog on left"] * phrases, tmp_path / "photo.jpg"
    Image.fromarray(photo(480, 640, seed=0)).save(path)
    vocabulary, config = WordVocabulary(texts[0].split()), model_preset(name, "small")
    tokenizer = Tokenizer(parsers.RULES, vocabulary, config.text.max_words)
    segmenter = Segmenter(Checkpoint(build_model(config, len(vocabulary)), tokenizer), measure.DEVICE)
    reference = eager_peer(segmenter.model)

    @torch.no_grad()
    def eager():
        image = read_image(path)
        placement = place(image.shape[:2], config.image_size)
        square = square_image(image, placement).permute(2, 0, 1)[None]
        inputs = (square, *tokenizer(texts).on_images([0] * phrases))
        logits = reference(*(tensor.to(measure.DEVICE) for tensor in inputs))[:, 0]
        return torch.stack([to_original(square, placement).sigmoid() for square in logits]).cpu()

    sides = {"ours": lambda: torch.from_numpy(segmenter.predict(path, texts).probabilities), "eager": eager}
    measure.assert_agree([sides["ours"]()], [eager()], torch.float32)
    compare(SECTION, f"{name.upper()} small, predict, 640×480 JPEG, E={phrases}", sides, rounds=9)
