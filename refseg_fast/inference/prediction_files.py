"""What the predict command writes."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from refseg_fast.data import masks
from refseg_fast.data.image_files import FORMATS, is_named_as_image, read_image
from refseg_fast.errors import InputError
from refseg_fast.files import write_atomically
from refseg_fast.inference.explain import draw_explanation
from refseg_fast.inference.exported import ExportedSegmenter
from refseg_fast.inference.prediction import (
    DEFAULT_THRESHOLD,
    Prediction,
    box_of,
    check_threshold,
    file_stem,
    write_pictures,
)
from refseg_fast.inference.segmenter import Segmenter
from refseg_fast.models.vlt.model import VLT
from refseg_fast.settings import new_file, user_path
from refseg_fast.terminal import numbered, say

OUR_ENDINGS = (".mask.png", ".overlay.png", ".cutout.png", ".explain.png", ".rle.json")


class WrittenFiles(NamedTuple):
    masks: list[Path]
    broken_images: list[Path]


@dataclass(frozen=True, kw_only=True)
class Outputs:
    """What is written beside each mask. These are the command's flags."""

    threshold: float = DEFAULT_THRESHOLD
    overlays: bool = True
    cutouts: bool = False
    rle: bool = False
    jsonl: str | Path | None = None
    explain: bool = False
    point: Sequence[int] | None = None

    def __post_init__(self) -> None:
        check_threshold(self.threshold)
        if self.jsonl is not None:
            new_file(self.jsonl, "--jsonl")


def write_predictions(
    segmenter: Segmenter | ExportedSegmenter,
    sources: str | Path | Sequence[str | Path],
    texts: str | Sequence[str],
    out: str | Path,
    *,
    on_mask: Callable[[Path], None] | None = None,
    **flags: Any,
) -> WrittenFiles:
    """For images and folders. Among several images, a broken one is named, and the others are still done.

    The keywords are those of `Outputs`.
    """
    wanted = Outputs(**flags)
    if wanted.explain and not isinstance(segmenter, Segmenter):
        raise InputError("an export has no attention maps: for --explain, give the run folder")
    if wanted.point and not (wanted.explain and isinstance(getattr(segmenter, "model", None), VLT)):
        raise InputError("--point is for --explain with VLT, and does nothing otherwise: leave it out")
    given = [
        user_path(each, "an image") for each in ([sources] if isinstance(sources, str | Path) else sources)
    ]
    out, written, model = user_path(out, "--out"), WrittenFiles([], []), segmenter.checkpoint.digest()
    if segmenter.precision != "float32":
        model += segmenter.precision.encode()
    if wanted.threshold != DEFAULT_THRESHOLD:
        model += str(wanted.threshold).encode()
    phrases = segmenter.read(texts)
    for phrase in phrases:
        for note in phrase.notes:
            say(f"note: {note}")
    paths = list(
        dict.fromkeys(path for each in given for path in (_images_in(each) if each.is_dir() else [each]))
    )
    if wanted.jsonl and not segmenter.has_scores:
        say("note: this model was trained without absent phrases, so it has no scores")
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
        prediction = segmenter.segment(image, phrases).with_threshold(wanted.threshold)
        for index, phrase in enumerate(phrases):
            stem = file_stem(path.stem, phrase, origin)
            written.masks.append(_write_answer(prediction, index, path, out, stem, wanted))
            if wanted.explain and isinstance(segmenter, Segmenter):
                from_point = f".{wanted.point[0]}-{wanted.point[1]}" if wanted.point else ""
                draw_explanation(
                    out / f"{stem}{from_point}.explain.png", segmenter, image, phrase, wanted.point
                )
            if on_mask:
                on_mask(written.masks[-1])
    if written.broken_images:
        say(f"error: {len(written.broken_images):,} of the {len(paths):,} images could not be read")
    return written


def _write_answer(
    prediction: Prediction, index: int, image: Path, out: Path, stem: str, wanted: Outputs
) -> Path:
    mask, text = prediction.mask(index), prediction.phrases[index].text
    score = None if prediction.scores is None else float(prediction.scores[index])
    file = write_pictures(out, stem, prediction.image, mask, overlay=wanted.overlays, cutout=wanted.cutouts)
    if not mask.any():
        reason = "" if score is None else f", with a score of {score:.2f}"
        say(f"note: the mask of {text!r} in {image} is empty{reason}")
    if wanted.rle or wanted.jsonl:
        entry = {
            "image": str(image),
            "text": text,
            "segmentation": {"size": mask.shape, "counts": masks.encode(mask)},
        }
        if wanted.rle:
            write_atomically(out / f"{stem}.rle.json", json.dumps(entry) + "\n")
        if wanted.jsonl:
            # Line by line, so that a run that is stopped keeps what it has done.
            with user_path(wanted.jsonl, "--jsonl").open("a") as lines:
                lines.write(json.dumps(entry | {"box": box_of(mask), "score": score}) + "\n")
    return file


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
        files_are = numbered(len(others), "[file is|files are]")
        say(f"note: {files_are} left out for not having an image's ending, such as {others[0].name}")
    return images
