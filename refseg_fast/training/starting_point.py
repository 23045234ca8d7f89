"""The model that a new run starts from: fresh, or another run's with new words added."""

from typing import Any

import numpy as np
import torch

from refseg_fast.checkpoints import FROM_A_FILE, Checkpoint, load_checkpoint, read_description
from refseg_fast.data.division import Division
from refseg_fast.data.mixture import Mixture
from refseg_fast.data.records import Split
from refseg_fast.encoders import TextConfig
from refseg_fast.encoders.network import misfit_weights
from refseg_fast.encoders.origins import current_origins, rebuilding
from refseg_fast.encoders.pretrained_text import piece_vocabulary
from refseg_fast.encoders.sources import public_name
from refseg_fast.errors import InputError
from refseg_fast.models import SegmentationModel, build_model
from refseg_fast.scoring.training_data import is_training_file, lacks_splits, run_division
from refseg_fast.terminal import numbered, say
from refseg_fast.text import parsers
from refseg_fast.text.tokenizer import Tokenizer
from refseg_fast.text.vocabulary import UNKNOWN, Vocabulary, WordVocabulary
from refseg_fast.text.word_vectors import read_vectors
from refseg_fast.training.config import TrainConfig

EMBEDDING = "text.embedding.weight"


def choose_parser(config: TrainConfig) -> str:
    if config.run.init:
        return read_description(config.run.init)["parser"]
    if config.data.data is None:
        return parsers.RULES
    return parsers.TREES if config.model.architecture.reads_trees(config.model) else parsers.TOKENS


def choose_division(config: TrainConfig) -> Division:
    """A fine-tune on its checkpoint's own file holds out the same photos, which it has not seen."""
    init = config.run.init
    if not init or run_division(read_description(init)["training"]) != "by_name":
        return "by_content"
    initial = load_checkpoint(init, config.model.architecture)
    has_its_file = any(lacks_splits(data) and is_training_file(data, initial) for data in config.data.each())
    return "by_name" if has_its_file else "by_content"


def starting_point(config: TrainConfig, split: Split, parser: str) -> Checkpoint:
    text, init = config.model.text, config.run.init
    initial = load_checkpoint(init, config.model.architecture) if init else None
    known = initial.tokenizer.stored()["vocabulary"] if initial else []
    if initial:
        _check_text_encoder(text, initial.model.config.text, str(init))
    # A pretrained encoder has its own pieces.
    words = (
        [] if text.is_pretrained else [*split.words, *(split.mirrored_words if config.recipe.augment else ())]
    )
    new_words = [word for word in words if not initial or word not in initial.tokenizer.vocabulary]
    vectors: dict[str, np.ndarray] = {}
    has_vectors = text.vectors != "random" and not (initial and text.vectors.startswith(FROM_A_FILE))
    if has_vectors and new_words:
        vectors = read_vectors(text.vectors, words, 0 if initial else text.common_words)
        _take_width(config, len(next(iter(vectors.values()))))
        found = sum(word in vectors for word in split.words)
        say(
            f"Vectors   {text.vectors} has {found:,} of the {len(split.words):,} words "
            f"({found / len(split.words):.1%})"
        )
    vocabulary = WordVocabulary([*known, *new_words, *vectors])
    tokens: Vocabulary = vocabulary
    if text.is_pretrained:
        tokens = initial.tokenizer.vocabulary if initial else piece_vocabulary(str(text.encoder))

    torch.manual_seed(config.run.seed)
    with rebuilding(current_origins(initial.model).values() if initial else ()):
        model = build_model(config.model, len(tokens), pretrained=initial is None)
    if vectors:
        if EMBEDDING not in model.state_dict():
            raise InputError("this model's text encoder takes no word vectors: pass --text.vectors random")
        embedding = model.state_dict()[EMBEDDING]
        table = torch.from_numpy(np.stack(list(vectors.values())))
        # Words without a vector start at random, at the others' scale.
        embedding.mul_(table.std())
        embedding[[vocabulary.index[word] for word in vectors]] = table
    images = split.known_by
    if initial:
        _take_weights(model, initial.model, str(init))
        # Frozen, they would stay all alike.
        if not text.frozen:
            _start_as_unknown(model, [vocabulary.index[word] for word in new_words if word not in vectors])
        images = np.concatenate([initial.training_images, images])
        counts = "" if text.is_pretrained else f": {len(known):,} known words, {len(new_words):,} new"
        say(f"Init      {init}{counts}")
    training: dict[str, Any] = {
        "preset": config.run.preset,
        "dataset": split.dataset,
        "partition": split.partition,
        "seed": config.run.seed,
        "absent_phrases": split.has_absent_phrases,
    }
    if isinstance(split, Mixture):
        training["sources"] = [{"dataset": p.dataset, "fingerprint": p.fingerprint} for p in split.parts]
    return Checkpoint(model, Tokenizer(parser, tokens, text.max_words), np.unique(images), training)


def _check_text_encoder(new: TextConfig, old: TextConfig, init: str) -> None:
    if (new.is_pretrained or old.is_pretrained) and public_name(new.encoder or "") != old.encoder:
        raise InputError(
            f"{init} was trained with another text encoder: with --init, leave out --text.encoder"
        )


def _take_width(config: TrainConfig, width: int) -> None:
    text, preset = config.model.text, config.model.architecture.preset(config.run.preset)
    usual = preset.get("text", {}).get("dimensions", TextConfig.dimensions)
    if not config.run.init and text.dimensions not in (width, usual):
        raise InputError(
            f"text.dimensions is {text.dimensions}, but {text.vectors} has {width}: set it to {width}"
        )
    text.dimensions = width


def _start_as_unknown(model: SegmentationModel, words: list[int]) -> None:
    """That is how the checkpoint read them, so the start scores as the checkpoint does."""
    if (embedding := model.state_dict().get(EMBEDDING)) is not None:
        embedding[words] = embedding[UNKNOWN].clone()


def _take_weights(model: SegmentationModel, source: SegmentationModel, name: str) -> None:
    weights, wanted = source.state_dict(), model.state_dict()
    known = weights.get(EMBEDDING)
    if known is not None and known.shape[1] == wanted[EMBEDDING].shape[1]:
        weights[EMBEDDING] = torch.cat([known, wanted[EMBEDDING][len(known) :]])
        # 0.1.0's mirroring could train it.
        weights[EMBEDDING][UNKNOWN] = 0
    new, old = model.config.backbone, source.config.backbone
    if (new.mean, new.std, new.channel_order) != (old.mean, old.std, old.channel_order):
        raise InputError(
            f"{name} was trained with other colours: with --init, leave out "
            "--backbone.mean, --backbone.std and --backbone.channel_order"
        )
    if misfits := misfit_weights(weights, wanted):
        raise InputError(
            f"{numbered(len(misfits), '[weight does|weights do]')} not fit this model, such as {misfits[0]} "
            f"of {name}: with --init, leave out the flags that change the model"
        )
    model.load_state_dict(weights)
