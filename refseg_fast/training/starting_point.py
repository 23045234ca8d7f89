"""The model that a new run starts from: fresh, or another run's with new words added."""

import numpy as np
import torch

from refseg_fast.checkpoints import Checkpoint, load_checkpoint, read_description
from refseg_fast.data import parsers
from refseg_fast.data.records import Split
from refseg_fast.data.vocabulary import Vocabulary
from refseg_fast.data.word_vectors import read_vectors
from refseg_fast.errors import InputError
from refseg_fast.models import SegmentationModel, build_model
from refseg_fast.models.backbone import misfit_weights
from refseg_fast.terminal import say
from refseg_fast.training.config import TrainConfig

EMBEDDING = "text.embedding.weight"


def choose_parser(config: TrainConfig) -> str:
    if config.init:
        return read_description(config.init)["parser"]
    if config.data is None:
        return parsers.RULES
    return parsers.TREES if config.model == "lscm" and config.lscm.context else parsers.TOKENS


def starting_point(config: TrainConfig, split: Split, parser: str) -> Checkpoint:
    initial = load_checkpoint(config.init) if config.init else None
    known = initial.vocabulary.words if initial else []
    new_words = [word for word in split.words if not initial or word not in initial.vocabulary.index]
    vectors: dict[str, np.ndarray] = {}
    if config.text.vectors != "random" and new_words:
        vectors = read_vectors(config.text.vectors, split.words, 0 if initial else config.text.common_words)
        config.text.dimensions = len(next(iter(vectors.values())))
        found = sum(word in vectors for word in split.words)
        say(
            f"Vectors   {config.text.vectors} has {found:,} of the {len(split.words):,} words "
            f"({found / len(split.words):.1%})"
        )
    vocabulary = Vocabulary([*known, *new_words, *vectors])

    torch.manual_seed(config.seed)
    model = build_model(config, len(vocabulary), pretrained=initial is None)
    embedding = model.text.embedding.weight.detach()
    if vectors:
        table = torch.from_numpy(np.stack(list(vectors.values())))
        # Words without a vector start at random, at the others' scale.
        embedding.mul_(table.std())
        embedding[[vocabulary.index[word] for word in vectors]] = table
    images = split.image_keys
    if initial:
        _take_weights(model, initial.model, str(config.init))
        images = np.concatenate([initial.training_images, images])
        say(f"Init      {config.init}: {len(known):,} known words, {len(new_words):,} new")
    training = {
        "preset": config.preset,
        "dataset": split.dataset,
        "partition": split.partition,
        "seed": config.seed,
    }
    return Checkpoint(model, vocabulary, parser, np.unique(images), training)


def _take_weights(model: SegmentationModel, source: SegmentationModel, name: str) -> None:
    weights, wanted = source.state_dict(), model.state_dict()
    known = weights[EMBEDDING]
    if known.shape[1] == wanted[EMBEDDING].shape[1]:
        weights[EMBEDDING] = torch.cat([known, wanted[EMBEDDING][len(known) :]])
    if misfits := misfit_weights(weights, wanted):
        raise InputError(
            f"{len(misfits)} weights of {name} do not fit this model, such as {misfits[0]}: "
            "with --init, leave out the flags that change the model"
        )
    model.load_state_dict(weights)
