"""What the predict command writes."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from refseg_fast.data import masks
from refseg_fast.data.image_files import FORMATS, read_image
from refseg_fast.errors import InputError
from refseg_fast.files import write_atomically, write_png
from refseg_fast.inference.explain import draw_explanation
from refseg_fast.inference.segmenter import Segmenter
from refseg_fast.pictures.overlay import overlay
from refseg_fast.terminal import say
from refseg_fast.text.parsers import clean_text
from refseg_fast.text.tokenizer import Phrase

OUR_ENDINGS = (".mask.png", ".overlay.png", ".explain.png", ".rle.json")


class WrittenFiles(NamedTuple):
    masks: list[Path]
    broken_images: list[Path]


def write_predictions(
    segmenter: Segmenter,
    source: str | Path,
    texts: str | Sequence[str],
    out: str | Path,
    *,
    rle: bool = False,
    explain: bool = False,
    point: Sequence[int] | None = None,
    on_mask: Callable[[Path], None] | None = None,
) -> WrittenFiles:
    """For an image or a folder. In a folder, a broken image is named, and the others are still done."""
    source, out, written = Path(source), Path(out), WrittenFiles([], [])
    phrases = segmenter.read(texts)
    for phrase in phrases:
        for note in phrase.notes:
            say(f"note: {note}")
    paths = _images_in(source) if source.is_dir() else [source]
    for path in paths:
        try:
            image = read_image(path)
        except InputError as error:
            if not source.is_dir():
                raise
            say(f"error: {error}")
            written.broken_images.append(path)
            continue
        out.mkdir(parents=True, exist_ok=True)
        prediction = segmenter.segment(image, phrases)
        for index, phrase in enumerate(phrases):
            mask, stem = prediction.mask(index), _stem(path, phrase)
            write_png(out / f"{stem}.mask.png", Image.fromarray(mask.astype(np.uint8) * 255))
            write_png(out / f"{stem}.overlay.png", overlay(image, mask))
            if rle:
                segmentation = {"size": mask.shape, "counts": masks.encode(mask)}
                entry = {"image": str(path), "text": phrase.text, "segmentation": segmentation}
                write_atomically(out / f"{stem}.rle.json", json.dumps(entry) + "\n")
            if explain:
                draw_explanation(out / f"{stem}.explain.png", segmenter, image, phrase, point)
            written.masks.append(out / f"{stem}.mask.png")
            if on_mask:
                on_mask(written.masks[-1])
    if written.broken_images:
        say(f"error: {len(written.broken_images):,} of the {len(paths):,} images could not be read")
    return written


def _images_in(folder: Path) -> list[Path]:
    endings = {ending for ending, name in Image.registered_extensions().items() if name in FORMATS}
    files = [
        p
        for p in sorted(folder.iterdir())
        if p.is_file() and p.name[0] != "." and not p.name.endswith(OUR_ENDINGS)
    ]
    images = [path for path in files if path.suffix.lower() in endings]
    if not images:
        raise InputError(f"{folder} holds no image of {', '.join(FORMATS)}: sub-folders are not searched")
    if others := sorted(set(files) - set(images)):
        say(f"note: {len(others):,} files are not named as images and are left out, such as {others[0].name}")
    return images


def _stem(image: Path, phrase: Phrase) -> str:
    """Readable, short and free of path syntax. The digest keeps other images' and phrases' files apart."""
    text = clean_text(phrase.text)
    digest = hashlib.sha256(os.fsencode(image.resolve()) + b"\0" + text.encode()).hexdigest()[:8]
    parts = (
        "-".join(re.findall(r"\w+", part)).encode()[:80].decode(errors="ignore")
        for part in (image.stem, text)
    )
    return ".".join(filter(None, [*parts, digest]))
