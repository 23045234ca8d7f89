"""The `small` preset on RefCOCO as a plain PyTorch script on the reference: the peer of `whole_run.py`.

It has the same model, recipe and precision. It decodes each image once a batch, and runs its backbone once.
From the package it takes only the reference, the preset's numbers and the handling of words.
"""

from refseg_fast.cli import keep_memory_warm

keep_memory_warm()

import argparse  # noqa: E402
import collections  # noqa: E402
import itertools  # noqa: E402
import json  # noqa: E402
import math  # noqa: E402
import pickle  # noqa: E402
import random  # noqa: E402
import time  # noqa: E402
from pathlib import Path  # noqa: E402

import numpy as np  # noqa: E402
import torch  # noqa: E402
import torch.nn.functional as F  # noqa: E402
from PIL import Image, ImageOps  # noqa: E402
from pycocotools import mask as coco  # noqa: E402

from benchmarks.measure import DEVICE  # noqa: E402
from benchmarks.peers import eager_peer  # noqa: E402
from refseg_fast import devices  # noqa: E402
from refseg_fast.models import build_model, model_preset  # noqa: E402
from refseg_fast.text import mirroring, parsers  # noqa: E402
from refseg_fast.text.tokenizer import Tokenizer  # noqa: E402
from refseg_fast.text.vocabulary import WordVocabulary  # noqa: E402


def read_refcoco(root, split, parser):
    """For each image: its file, and a (segmentation, sentence) for each expression."""
    instances = json.loads((root / "refcoco/instances.json").read_bytes())
    files = {image["id"]: image["file_name"] for image in instances["images"]}
    segmentations = {annotation["id"]: annotation["segmentation"] for annotation in instances["annotations"]}
    refs = [ref for ref in pickle.loads((root / "refcoco/refs(unc).p").read_bytes()) if ref["split"] == split]
    rows = [(ref, parsers.clean_text(sentence["sent"])) for ref in refs for sentence in ref["sentences"]]
    folder = next((root / "images").rglob("train2014"))
    images = collections.defaultdict(list)
    for (ref, _), sentence in zip(rows, parsers.parse(parser, [text for _, text in rows]), strict=True):
        images[folder / files[ref["image_id"]]].append((segmentations[ref["ann_id"]], sentence))
    return list(images.items())


def draw_mask(segmentation, picture):
    return coco.decode(coco.merge(coco.frPyObjects(segmentation, picture.height, picture.width)))


def fit(picture, side, zoom=1, shift=(0.5, 0.5)):
    """The picture's size in the square, and its corner."""
    size = [round(length * side * zoom / max(picture.size)) for length in picture.size]
    return size, [int((side - length) * share) for length, share in zip(size, shift, strict=True)]


def on_square(picture, side, size, corner, fill, mirror=False):
    square = Image.new(picture.mode, (side, side), fill)
    square.paste(picture.resize(size, Image.Resampling.BILINEAR), corner)
    return torch.from_numpy(np.array(ImageOps.mirror(square) if mirror else square))


def training_batches(images, tokenizer, side, batch_size):
    """Without end. An image's expressions stay together."""
    while True:
        rows = [(image, row) for image in random.sample(images, len(images)) for row in image[1]]
        for first in range(0, len(rows), batch_size):
            squares, masks, sentences, image_index = [], [], [], []
            for (file, every), group in itertools.groupby(rows[first:][:batch_size], lambda row: row[0]):
                picture, drawn = Image.open(file).convert("RGB"), {}
                place = fit(picture, side, random.uniform(0.75, 1), (random.random(), random.random()))
                mirror = random.random() < 0.5 and mirroring.can_be_mirrored([s.words for _, s in every])
                for _, (segmentation, sentence) in group:
                    if id(segmentation) not in drawn:
                        mask = Image.fromarray(draw_mask(segmentation, picture) * 255)
                        drawn[id(segmentation)] = on_square(mask, side, *place, 0, mirror)
                    masks.append(drawn[id(segmentation)])
                    sentences.append(mirroring.mirrored(sentence) if mirror else sentence)
                    image_index.append(len(squares))
                squares.append(on_square(picture, side, *place, (128, 128, 128), mirror))
            expressions = tokenizer.encode(sentences).on_images(image_index)
            inputs = torch.stack(squares).permute(0, 3, 1, 2), *expressions
            yield [tensor.to(DEVICE) for tensor in inputs], torch.stack(masks).to(DEVICE)


def loss_of(logits, masks, recipe):
    targets = F.avg_pool2d(masks[:, None] / 255, recipe["loss_stride"]).expand_as(logits)
    entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean((2, 3))
    found = logits.sigmoid()
    dice = 1 - (2 * (found * targets).sum((2, 3)) + 1) / ((found + targets).sum((2, 3)) + 1)
    mask, *auxiliary = (entropy + recipe["dice"] * dice).mean(0)
    return (1 - 0.1 * len(auxiliary)) * mask + 0.1 * sum(auxiliary)


@torch.no_grad()
def mean_iou(model, images, tokenizer, side):
    """In float32, and at each image's own size."""
    model.eval()
    ious = []
    for first in range(0, len(images), 5):
        pictures = [Image.open(file).convert("RGB") for file, _ in images[first:][:5]]
        rows = [(number, *row) for number, (_, own) in enumerate(images[first:][:5]) for row in own]
        squares = torch.stack([on_square(p, side, *fit(p, side), (128, 128, 128)) for p in pictures])
        expressions = tokenizer.encode([row[2] for row in rows]).on_images([row[0] for row in rows])
        logits = model(*(tensor.to(DEVICE) for tensor in (squares.permute(0, 3, 1, 2), *expressions)))
        for (number, segmentation, _), square in zip(rows, logits, strict=True):
            (width, height), (left, top) = fit(pictures[number], side)
            truth = torch.from_numpy(draw_mask(segmentation, pictures[number])).bool().to(DEVICE)
            inner = square[None, :, top : top + height, left : left + width]
            mask = F.interpolate(inner, truth.shape, mode="bilinear")[0, 0] > 0
            ious.append((mask & truth).count_nonzero() / (mask | truth).count_nonzero())
    model.train()
    return torch.stack(ious).mean().item()


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("data", type=Path)
    flags.add_argument("out", type=Path)
    flags.add_argument("--model", default="vlt")
    flags.add_argument("--fifths", type=int, default=5, help="stops after this many of the five validations")
    asked = flags.parse_args()
    random.seed(0)
    torch.manual_seed(0)

    parser = parsers.TREES if asked.model == "lscm" else parsers.RULES
    train, val = (read_refcoco(asked.data, split, parser) for split in ("train", "val"))
    words = [word for _, rows in train for _, sentence in rows for word in sentence.words]
    vocabulary = WordVocabulary(list(dict.fromkeys([*words, *map(mirroring.mirrored_word, words)])))
    config = model_preset(asked.model, "small")
    recipe, side = config.architecture.preset("small")["recipe"], config.image_size
    tokenizer = Tokenizer(parser, vocabulary, config.text.max_words)
    model = eager_peer(build_model(config, len(vocabulary), pretrained=True))
    model.to(DEVICE, memory_format=torch.channels_last).train()

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.dim() > 1], "weight_decay": recipe["weight_decay"]},
        {"params": [p for p in trained if p.dim() <= 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, recipe["learning_rate"], fused=True)
    steps_per_epoch = math.ceil(sum(len(rows) for _, rows in train) / recipe["batch_size"])
    steps = max(recipe["epochs"] * steps_per_epoch, recipe["min_steps"])
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: min(1, (n + 1) / (0.05 * steps)) * (1 + math.cos(math.pi * n / steps)) / 2
    )
    batches = training_batches(train, tokenizer, side, recipe["batch_size"])
    precision = devices.fastest_precision(DEVICE)

    best, ends = 0, [time.perf_counter()]
    for fifth in range(asked.fifths):
        for _ in range(steps * fifth // 5, steps * (fifth + 1) // 5):
            inputs, masks = next(batches)
            with devices.autocast(DEVICE, precision):
                logits = model(*inputs, stride=recipe["loss_stride"])
            optimizer.zero_grad()
            loss_of(logits, masks, recipe).backward()
            torch.nn.utils.clip_grad_norm_(trained, recipe["clip_norm"])
            optimizer.step()
            schedule.step()
        if (score := mean_iou(model, val, tokenizer, side)) > best:
            best = score
            torch.save(model.state_dict(), asked.out / "best.pt")
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, asked.out / "last.pt")
        ends.append(time.perf_counter())
        print(json.dumps({"mean_iou": best, "seconds": ends[-1] - ends[-2]}), flush=True)


if __name__ == "__main__":
    main()
