"""A text encoder of BERT's, SigLIP's or CLIP's kind, with a layer that brings it to the model's width."""

import json
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from refseg_fast.encoders.fast_layers import fast_layers
from refseg_fast.encoders.origins import mark, open_encoder
from refseg_fast.encoders.phrase_memory import remembered_states
from refseg_fast.encoders.recurrent import both_ways, recur
from refseg_fast.encoders.sources import Source, absolute_name
from refseg_fast.encoders.text_features import TextConfig, TextFeatures
from refseg_fast.encoders.transformers_models import brief, plain_config, transformers_model
from refseg_fast.errors import InputError
from refseg_fast.nn.layers import call, runs_eagerly_on_cpu
from refseg_fast.text.piece_vocabulary import FIRST_PIECE, PieceVocabulary
from refseg_fast.text.vocabulary import PADDING

# New phrases run this many at a time in training. It is fixed, so that no rounding depends on the batch.
TRAINING_BATCH = 4


class PretrainedTextEncoder(nn.Module):
    before: Tensor
    after: Tensor

    def __init__(self, config: TextConfig, channels: int) -> None:
        super().__init__()
        origin, weights = open_encoder(str(config.encoder), "text", _describe)
        self.network = transformers_model(origin, weights)
        mark(self.network, origin)
        own, stated = self.network.config, origin.description
        self.frozen, self.max_words = bool(config.frozen), config.max_words
        self.network.requires_grad_(not self.frozen)
        # SigLIP was trained on rows of one length with no mask, and reads the sentence at their very end.
        self.sees_padding = own.model_type.startswith("siglip")
        self.has_own_pooling = hasattr(own, "projection_size") or hasattr(own, "projection_dim")
        specials = len(stated["before"]) + len(stated["after"])
        longest = min(getattr(own, "max_position_embeddings", stated["longest"]), stated["longest"])
        if self.max_words + specials > longest:
            raise InputError(f"text.max_words must be at most {longest - specials} for {origin.name}")
        if stated["vocabulary_size"] > own.vocab_size:
            raise InputError(f"the tokenizer of {origin.name} has more pieces than its model: get both again")
        self.length = own.max_position_embeddings if self.sees_padding else self.max_words + specials
        # What follows a sentence, for as far as any row can need it.
        after = stated["after"] + [stated["padding"]] * self.length
        self.closing_tokens = len(stated["after"])
        self.register_buffer("before", torch.tensor(stated["before"], dtype=torch.int64), persistent=False)
        self.register_buffer("after", torch.tensor(after), persistent=False)
        self.words = nn.Linear(own.hidden_size, channels)
        self.sentence = nn.Linear(getattr(own, "projection_size", own.hidden_size), channels)
        self.is_recurrent = config.recurrent
        if self.is_recurrent:
            self.pieces = nn.Linear(self.network.get_input_embeddings().embedding_dim, channels)
            self.rightward, self.leftward = (nn.GRU(channels, channels, batch_first=True) for _ in range(2))
        self.train()

    def train(self, mode: bool = True) -> "PretrainedTextEncoder":
        super().train(mode)
        self.network.train(mode and not self.frozen)
        return self

    def forward(self, tokens: Tensor) -> TextFeatures:
        states, embedding = self.states(tokens)
        words, sentence = call(self.words, _normed(states)), call(self.sentence, _normed(embedding))
        if self.is_recurrent:
            added = recur(self._read_pieces, tokens, self.max_words)
            words, sentence = words + added.words, sentence + added.sentence
        return TextFeatures(words, sentence, tokens != PADDING, embedding)

    def _read_pieces(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        vectors = self.network.get_input_embeddings()((tokens - FIRST_PIECE).clamp_min(0))
        return both_ways(self.rightward, self.leftward, self.pieces(_normed(vectors)), tokens != PADDING)

    def states(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The network's own last states of the pieces, `[E,T,H]` and 0 on padding, and of the sentence."""
        rows = F.pad(tokens, (0, self.max_words - tokens.shape[1]), value=PADDING)
        found = None
        if runs_eagerly_on_cpu(tokens):
            found = remembered_states(self.network, self._run, rows, TRAINING_BATCH if self.training else 1)
        words, sentence = found or self._run(rows)
        return words.narrow(1, 0, tokens.shape[1]), sentence

    def _run(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        start, real = len(self.before), tokens != PADDING
        room = self.length - start
        past_the_end = torch.arange(room, device=tokens.device) - real.sum(1, keepdim=True)
        pieces = F.pad(tokens - FIRST_PIECE, (0, room - self.max_words))
        ids = torch.where(past_the_end < 0, pieces, self.after[past_the_end.clamp_min(0)])
        mask = (past_the_end < self.closing_tokens).long()
        if start:
            ids, mask = (
                torch.cat([self.before.expand(ids.shape[0], -1), ids], 1),
                F.pad(mask, (start, 0), value=1),
            )
        with fast_layers():
            result = self.network(input_ids=ids, attention_mask=None if self.sees_padding else mask)
        states, dtype = result.last_hidden_state, self.words.weight.dtype
        if self.has_own_pooling:
            sentence = result.pooler_output
        else:
            sentence = (states.to(dtype) * mask[:, :, None]).sum(1) / mask.sum(1, keepdim=True)
        return (states[:, start : start + self.max_words] * real[:, :, None]).to(dtype), sentence.to(dtype)


def _normed(rows: Tensor) -> Tensor:
    return F.layer_norm(rows, rows.shape[-1:])


def piece_vocabulary(name: str) -> PieceVocabulary:
    return _vocabulary(Source(absolute_name(name, "text.encoder")))


def _vocabulary(source: Source) -> PieceVocabulary:
    source.config()
    saved = source.settings("tokenizer.json") or json.loads(_converted_tokenizer(source))
    return PieceVocabulary(json.dumps(saved, ensure_ascii=False, separators=(",", ":")))


def _converted_tokenizer(source: Source) -> str:
    """Older models have only their lists of pieces."""
    from transformers import AutoTokenizer

    names = ("vocab.txt", "vocab.json", "merges.txt", "spiece.model", "sentencepiece.bpe.model")
    if not (lists := [file for name in names if (file := source.file(name))]):
        raise InputError(
            f"{source.name} has no tokenizer: choose a text model, or save its tokenizer beside it"
        )
    source.file("tokenizer_config.json")
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(lists[0].parent, trust_remote_code=False)
        return tokenizer.backend_tokenizer.to_str()
    except Exception as error:
        raise InputError(
            f"{source.name} has no tokenizer.json, and none can be made ({brief(error)}): put one beside it"
        ) from error


def _describe(source: Source) -> dict[str, Any]:
    config, vocabulary = plain_config(source.config()), _vocabulary(source)
    stated = source.settings("tokenizer_config.json")
    token = stated.get("pad_token")
    padding = vocabulary.id_of(token["content"] if isinstance(token, dict) else token) if token else None
    if padding is None:
        padding = config.get("text_config", config).get("pad_token_id", 1) or 0
    before, after = vocabulary.special_tokens()
    return {
        "config": config,
        "before": before,
        "after": after,
        "padding": padding,
        "longest": stated.get("model_max_length") or 512,
        "vocabulary_size": len(vocabulary) - FIRST_PIECE,
    }
