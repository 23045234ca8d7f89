"""Keeps what a frozen text network made of each phrase, for as long as the network stays as it is."""

import collections
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from refseg_fast._torch_private import is_fake, is_transforming, write_count
from refseg_fast.encoders.fixed import is_fixed
from refseg_fast.ops.formulas import is_autocast
from refseg_fast.text.vocabulary import PADDING

MOST_BYTES = 512 << 20
_SAMPLES_PER_WEIGHT = 16

_States = tuple[Tensor, Tensor]


class _Memory:
    """The phrases that were used longest ago go first."""

    def __init__(self, version: Any) -> None:
        self.version, self.bytes, self.lock = version, 0, threading.Lock()
        self.states: collections.OrderedDict[Any, _States] = collections.OrderedDict()

    def get(self, key: Any) -> _States | None:
        with self.lock:
            if key in self.states:
                self.states.move_to_end(key)
            return self.states.get(key)

    def put(self, key: Any, states: _States) -> None:
        with self.lock:
            if self.states.setdefault(key, states) is states:
                self.bytes += sum(part.nbytes for part in states)
            while self.bytes > MOST_BYTES:
                self.bytes -= sum(part.nbytes for part in self.states.popitem(last=False)[1])


_memories: weakref.WeakKeyDictionary[nn.Module, _Memory] = weakref.WeakKeyDictionary()


def remembered_states(
    network: nn.Module, run: Callable[[Tensor], _States], tokens: Tensor, batch_size: int
) -> _States | None:
    """`run(tokens)`, called for new phrases alone. None if the network may train or has additions."""
    if is_fake(tokens) or is_transforming() or not is_fixed(network):
        _memories.pop(network, None)
        return None
    version, memory = _version(network), _memories.get(network)
    if memory is None or memory.version != version:
        memory = _memories[network] = _Memory(version)
    manner = (batch_size, is_autocast(tokens) and torch.get_autocast_dtype("cpu"))
    phrases = [tuple(row) for row in tokens.tolist()]
    found: dict[Any, Any] = {phrase: memory.get((manner, phrase)) for phrase in phrases}
    new = [phrase for phrase, states in found.items() if states is None]
    for first in range(0, len(new), batch_size):
        batch = new[first : first + batch_size]
        results = run(torch.tensor((batch * batch_size)[:batch_size]))
        for phrase, words, sentence in zip(batch, *results, strict=False):
            found[phrase] = words[: len(phrase) - phrase.count(PADDING)].clone(), sentence.clone()
            memory.put((manner, phrase), found[phrase])
    words = nn.utils.rnn.pad_sequence([found[phrase][0] for phrase in phrases], batch_first=True)
    sentences = torch.stack([found[phrase][1] for phrase in phrases])
    return F.pad(words, (0, 0, 0, tokens.shape[1] - words.shape[1])), sentences


def _version(network: nn.Module) -> Any:
    """torch does not count a write through `.data`, so some values of each weight are read too."""
    weights = list(network.parameters())
    flat = [weight.reshape(-1) for weight in weights]
    samples = torch.cat([values[:: len(values) // _SAMPLES_PER_WEIGHT + 1] for values in flat])
    writes = [(weight.data_ptr(), weight.is_inference() or write_count(weight)) for weight in weights]
    return [type(layer) for layer in network.modules()], writes, samples.view(torch.uint8).numpy().tobytes()
