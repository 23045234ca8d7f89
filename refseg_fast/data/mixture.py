"""The splits of several datasets as one."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from refseg_fast.data.fingerprints import digest
from refseg_fast.data.records import Scene, Split


@dataclass(kw_only=True)
class Mixture(Split):
    parts: Sequence[Split]
    places: np.ndarray
    """`[I,2]`: each image's part, and its index there."""

    def scene(self, index: int) -> Scene:
        number, image = self.places[index].tolist()
        scene, source = self.parts[number].scene(image), {"source": self.parts[number].dataset}
        scene.expressions = [
            e._replace(id=f"{number + 1}-{e.id}", columns={**source, **e.columns}) for e in scene.expressions
        ]
        return scene


def mixed(name: str, parts: Sequence[Split], kept: Sequence[np.ndarray] | None = None) -> Mixture:
    """`kept` says of each part's images whether to take them."""
    counts = np.concatenate([part.expression_counts for part in parts])
    images = np.concatenate(kept) if kept else np.ones(len(counts), bool)
    expressions = np.repeat(images, counts)
    starts = np.cumsum([0, *(part.expression_objects[-1] + 1 for part in parts)])
    objects = np.concatenate([part.expression_objects + starts[n] for n, part in enumerate(parts)])
    places = [(number, image) for number, part in enumerate(parts) for image in range(part.image_count)]
    by_rank = itertools.chain.from_iterable(itertools.zip_longest(*(part.words for part in parts)))
    words = dict.fromkeys(word for word in by_rank if word is not None)
    mirrored_words = dict.fromkeys(word for part in parts for word in part.mirrored_words)
    return Mixture(
        name=name,
        dataset=" + ".join(part.dataset for part in parts),
        fingerprint=digest([*(part.fingerprint for part in parts), np.flatnonzero(~images).tolist()]),
        expression_counts=counts[images],
        expression_objects=np.unique(objects[expressions], return_inverse=True)[1],
        word_counts=np.concatenate([part.word_counts for part in parts])[expressions],
        image_keys=np.concatenate([part.image_keys for part in parts])[images],
        pixel_keys=np.concatenate([part.pixel_keys for part in parts])[images],
        words=list(words),
        mirrored_words=[word for word in mirrored_words if word not in words],
        notes=[f"{part.dataset}: {note}" for part in parts for note in part.notes],
        ignores_pixels=any(part.ignores_pixels for part in parts),
        has_absent_phrases=any(part.has_absent_phrases for part in parts),
        parts=parts,
        places=np.array(places)[images],
    )
