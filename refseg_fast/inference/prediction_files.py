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
from refseg_fast.inference.exported import ExportedSegmenter
from refseg_fast.inference.segmenter import Segmenter
from refseg_fast.models.vlt.model import VLT
from refseg_fast.pictures.overlay import overlay
from refseg_fast.settings import user_path
from refseg_fast.terminal import say
from refseg_fast.text.parsers import clean_text
from refseg_fast.text.tokenizer import Phrase

OUR_ENDINGS = (".mask.png", ".overlay.png", ".explain.png", ".rle.json")


class WrittenFiles(NamedTuple):
    masks: list[Path]
    broken_images: list[Path]


def write_predictions(
    segmenter: Segmenter | ExportedSegmenter,
    sources: str | Path | Sequence[str | Path],
    texts: str | Sequence[str],
    out: str | Path,
    *,
    rle: bool = False,
    explain: bool = False,
    point: Sequence[int] | None = None,
    on_mask: Callable[[Path], None] | None = None,
) -> WrittenFiles:
    """For images and folders. Among several images, a broken one is named, and the others are still done."""
    explainer = segmenter if explain and isinstance(segmenter, Segmenter) else None
    if explain and not explainer:
        raise InputError("an export has no attention maps: for --explain, give the run folder")
    if point and not (explainer and isinstance(explainer.model, VLT)):
        raise InputError("--point is for --explain with VLT, and does nothing otherwise: leave it out")
    given = [
        user_path(each, "an image") for each in ([sources] if isinstance(sources, str | Path) else sources)
    ]
    out, written, model = user_path(out, "--out"), WrittenFiles([], []), segmenter.checkpoint.digest()
    if segmenter.precision != "float32":
        model += segmenter.precision.encode()
    phrases = segmenter.read(texts)
    for phrase in phrases:
        for note in phrase.notes:
            say(f"note: {note}")
    paths = list(
        dict.fromkeys(path for each in given for path in (_images_in(each) if each.is_dir() else [each]))
    )
    for path in paths:
        try:
            image = read_image(path)
        except InputError as error:
            if given == [path]:
                raise
            say(f"error: {error}")
            written.broken_images.append(path)
            continue
        origin = hashlib.sha256(image.tobytes()).digest() + model + os.fsencode(path.resolve())
        out.mkdir(parents=True, exist_ok=True)
        prediction = segmenter.segment(image, phrases)
        for index, phrase in enumerate(phrases):
            mask, stem = prediction.mask(index), _stem(path, phrase, origin)
            write_png(out / f"{stem}.mask.png", Image.fromarray(mask.astype(np.uint8) * 255))
            write_png(out / f"{stem}.overlay.png", overlay(image, mask))
            if rle:
                segmentation = {"size": mask.shape, "counts": masks.encode(mask)}
                entry = {"image": str(path), "text": phrase.text, "segmentation": segmentation}
                write_atomically(out / f"{stem}.rle.json", json.dumps(entry) + "\n")
            if explainer:
                from_point = f".{point[0]}-{point[1]}" if point else ""
                draw_explanation(out / f"{stem}{from_point}.explain.png", explainer, image, phrase, point)
            written.masks.append(out / f"{stem}.mask.png")
            if on_mask:
                on_mask(written.masks[-1])
    if written.broken_images:
        say(f"error: {len(written.broken_images):,} of the {len(paths):,} images could not be read")
    return written


def is_named_as_image(path: str | Path) -> bool:
    return Image.registered_extensions().get(Path(path).suffix.lower()) in FORMATS


def _images_in(folder: Path) -> list[Path]:
    files = [
        p
        for p in sorted(folder.iterdir())
        if p.is_file() and p.name[0] != "." and not p.name.endswith(OUR_ENDINGS)
    ]
    images = [path for path in files if is_named_as_image(path)]
    if not images:
        raise InputError(f"{folder} holds no image of {', '.join(FORMATS)}: sub-folders are not searched")
    if others := sorted(set(files) - set(images)):
        say(f"note: {len(others):,} files are not named as images and are left out, such as {others[0].name}")
    return images


def _stem(image: Path, phrase: Phrase, origin: bytes) -> str:
    """Readable, short and free of path syntax. The digest keeps models, images and phrases apart."""
    text = clean_text(phrase.text)
    digest = hashlib.sha256(origin + b"\0" + text.encode()).hexdigest()[:8]
    parts = (
        "-".join(re.findall(r"\w+", part)).encode()[:80].decode(errors="ignore")
        for part in (image.stem, text)
    )
    return ".".join(filter(None, [*parts, digest]))
