"""What surrounds the model: loading, cached epochs, and prediction from a file to masks."""

import functools

import pytest
import torch
from PIL import Image

from benchmarks import measure
from benchmarks.peers import compiled_peer, eager_peer
from benchmarks.photos import photo
from refseg_fast import devices
from refseg_fast.data.batches import TrainingBatches
from refseg_fast.data.image_files import read_image
from refseg_fast.data.images import place, square_image
from refseg_fast.data.sampling import Group, MicroBatch
from refseg_fast.inference.protocols import to_original
from refseg_fast.models import build_model, model_preset
from refseg_fast.text import parsers
from refseg_fast.text.tokenizer import Tokenizer
from refseg_fast.text.vocabulary import WordVocabulary
from refseg_fast.training.objective import build_optimizer, summed_loss

SECTION = "Loading, cached epochs and prediction"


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


@pytest.mark.skipif(measure.DEVICE.type == "cuda", reason="by default a GPU has no feature cache")
@pytest.mark.parametrize("dtype", [measure.MAIN_DTYPE, measure.OTHER_DTYPE], ids=measure.dtype_name)
def test_later_epoch(compare, request, tmp_path, monkeypatch, dtype):
    """From files to updated weights: two of a step's 16 passes, each of 8 expressions on 8 images."""
    pytest.importorskip("timm")
    from benchmarks.standin import PlainDataset, write_generated
    from refseg_fast.data.datasets import DataConfig, open_split
    from refseg_fast.training.feature_cache import open_feature_caches
    from refseg_fast.training.resolve import resolve_config

    monkeypatch.setenv("REFSEG_FAST_CACHE", str(tmp_path / "cache"))
    passes, images, precision = 2, 8, measure.dtype_name(dtype)
    data = str(write_generated(tmp_path, passes * images))
    config = resolve_config({"model": "vlt", "preset": "paper", "data": data})
    split, side = open_split(DataConfig(data=data), "train", parsers.RULES), config.model.image_size
    tokenizer = Tokenizer(parsers.RULES, WordVocabulary(split.words), config.model.text.max_words)
    torch.manual_seed(0)
    model = build_model(config.model, len(tokenizer.vocabulary)).to(memory_format=torch.channels_last).train()
    optimizer = build_optimizer(model, config.recipe)
    for group in optimizer.param_groups:
        group["lr"] = 0  # The whole update is computed, and every side keeps the same weights.
    features, _ = open_feature_caches(config, model, precision, split, split)
    batches = TrainingBatches(split, tokenizer, side, cached=features.views)
    plain = PlainDataset(tmp_path, tokenizer.vocabulary, side)

    def cached_pass(numbers):
        batch = batches[MicroBatch([Group(image, [0]) for image in numbers])]
        return (features(batch.frames), *batch.expressions), batch.masks

    def plain_pass(numbers):
        pictures, masks, tokens = torch.utils.data.default_collate([plain[7 * image] for image in numbers])
        return (pictures.permute(0, 3, 1, 2), tokens[:, tokens.any(0)]), masks

    def step(form, load):
        optimizer.zero_grad()
        for first in range(0, passes * images, images):
            inputs, masks = load(range(first, first + images))
            with devices.autocast(measure.DEVICE, precision):
                logits = form(*inputs)
            loss = summed_loss(logits, masks, config.recipe)
            loss.backward()
        optimizer.step()
        return loss.detach()

    forms = {"ours": (model, cached_pass), "eager": (eager_peer(model), plain_pass)}
    if request.config.getoption("--compiled-models"):
        forms["compiled"] = (compiled_peer(model), plain_pass)
    sides = {name: functools.partial(step, *form) for name, form in forms.items()}
    first_epoch = sides["ours"]()
    assert len(list(features.views.store.folder.glob("*.features"))) == passes * images
    for run in sides.values():
        # The sides' dropout differs, so their losses agree only roughly.
        measure.assert_agree([run()], [first_epoch], torch.bfloat16)
    work = f"VLT paper, a later epoch, cached, {precision}"
    is_main = dtype == measure.MAIN_DTYPE
    compare(SECTION, f"{work}, E={passes * images}", sides, rounds=5, target=4, headline=is_main and work)


@pytest.mark.parametrize("phrases", [7, 1])
@pytest.mark.parametrize("name", ["vlt", "lscm"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=measure.dtype_name)
def test_prediction(compare, request, tmp_path, name, phrases, dtype):
    pytest.importorskip("timm")
    from refseg_fast.checkpoints import Checkpoint
    from refseg_fast.inference.segmenter import Segmenter

    texts, path = ["the dog on left"] * phrases, tmp_path / "photo.jpg"
    Image.fromarray(photo(480, 640, seed=0)).save(path)
    vocabulary, config = WordVocabulary(texts[0].split()), model_preset(name, "small")
    tokenizer = Tokenizer(parsers.RULES, vocabulary, config.text.max_words)
    checkpoint, precision = (
        Checkpoint(build_model(config, len(vocabulary)), tokenizer),
        measure.dtype_name(dtype),
    )
    segmenter = Segmenter(checkpoint, measure.DEVICE, precision)

    @torch.no_grad()
    def plain(reference):
        image = read_image(path)
        placement = place(image.shape[:2], config.image_size)
        square = square_image(image, placement).permute(2, 0, 1)[None]
        inputs = (square, *tokenizer(texts).on_images([0] * phrases))
        with devices.autocast(measure.DEVICE, precision):
            logits = reference(*(tensor.to(measure.DEVICE) for tensor in inputs))[:, 0].float()
        return torch.stack([to_original(square, placement).sigmoid() for square in logits]).cpu()

    sides = {"ours": lambda: torch.from_numpy(segmenter.predict(path, texts).probabilities)}
    sides["eager"] = functools.partial(plain, eager_peer(segmenter.model))
    if request.config.getoption("--compiled-models"):
        sides["compiled"] = functools.partial(plain, compiled_peer(segmenter.model))
    for side in sides.values():
        measure.assert_agree([side()], [sides["eager"]()], dtype)
    compare(
        SECTION, f"{name.upper()} small, predict, 640×480 JPEG, {precision}, E={phrases}", sides, rounds=15
    )
