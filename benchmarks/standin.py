"""A dataset with RefCOCO's proportions, and the plain loader that ours is compared with."""

import json
import pickle

import numpy as np
import torch
from PIL import Image

from benchmarks.photos import photo
from tests.datasets import write_refer


def write_generated(root, images):
    """640×480 JPEGs with seven expressions each, on 2.5 objects."""
    rng, refs = np.random.default_rng(0), []
    for image in range(images):
        for count in [(3, 4), (2, 2, 3)][image % 2]:
            angles = np.linspace(0, 2 * np.pi, 30)
            outline = np.stack([np.cos(angles), np.sin(angles)], 1) * rng.uniform(
                60, 140, (30, 1)
            ) + rng.uniform(150, 330, 2)
            refs.append((image, "train", [outline.ravel().tolist()], ["the dog on left"] * count))
    return write_refer(root, refs, picture=lambda image: photo(480, 640, seed=image))


class PlainDataset(torch.utils.data.Dataset):
    """One expression at a time with PIL and pycocotools, as referring-segmentation code usually does it."""

    def __init__(self, root, vocabulary, side):
        self.folder, self.vocabulary, self.side = root / "images/mscoco/images/train2014", vocabulary, side
        instances = json.loads((root / "refcoco/instances.json").read_bytes())
        self.images, self.annotations = (
            {entry["id"]: entry for entry in instances[key]} for key in ("images", "annotations")
        )
        refs = pickle.loads((root / "refcoco/refs(unc).p").read_bytes())
        self.samples = [
            (ref, sentence["sent"])
            for ref in refs
            if ref["split"] == "train"
            for sentence in ref["sentences"]
        ]

    def __len__(self):
        return len(self.samples)

    def _square(self, picture, fill):
        size = [round(length * self.side / max(picture.size)) for length in picture.size]
        square = Image.new(picture.mode, (self.side, self.side), fill)
        square.paste(
            picture.resize(size, Image.Resampling.BILINEAR), [(self.side - length) // 2 for length in size]
        )
        return torch.from_numpy(np.array(square))

    def __getitem__(self, index):
        from pycocotools import mask as coco

        ref, text = self.samples[index]
        image = Image.open(self.folder / self.images[ref["image_id"]]["file_name"]).convert("RGB")
        parts = coco.frPyObjects(self.annotations[ref["ann_id"]]["segmentation"], image.height, image.width)
        mask = Image.fromarray(coco.decode(coco.merge(parts) if isinstance(parts, list) else parts) * 255)
        tokens = [self.vocabulary.index.get(word, 1) for word in text.split()[:20]]
        return (
            self._square(image, (128, 128, 128)),
            self._square(mask, 0),
            torch.tensor(tokens + [0] * (20 - len(tokens))),
        )
