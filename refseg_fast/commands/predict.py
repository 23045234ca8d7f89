"""python -m refseg_fast.predict"""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from refseg_fast import cli
from refseg_fast.errors import InputError
from refseg_fast.terminal import printable


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.Parser(
        prog=cli.program("predict"),
        description="Segments what each phrase names. It writes a mask at the image's own size and an "
        "overlay to look at, and prints each mask's path.",
        epilog='Example: %(prog)s starter photo.jpg "dog on the left" "red umbrella"',
    )
    add = parser.add_argument
    add(
        "checkpoint",
        help="starter (which comes with the package), a run folder, its model.safetensors, or an export",
    )
    add("image", help="one or more images, or folders of them")
    add("text", nargs="*", help='one or more phrases, each in quotes: "dog on the left"')
    add("--model", metavar="CLASS", help=cli.MODEL_HELP)
    add("--out", metavar="DIR", default="predictions", help="the folder to write to (default: predictions)")
    add(
        "--threshold",
        type=float,
        default=0.5,
        help="a pixel is in the mask if its probability is above this (default: 0.5)",
    )
    add("--no_overlays", dest="overlays", action="store_false", help="skip the overlays, which saves time")
    add("--cutouts", action="store_true", help="also write each object on a transparent background")
    add("--jsonl", metavar="FILE", help="also write every mask, box and score to this new JSON Lines file")
    add("--rle", action="store_true", help="also write each mask as COCO run-length JSON")
    add("--explain", action="store_true", help="also draw what the model attended to")
    add(
        "--point",
        nargs=2,
        type=int,
        metavar=("X", "Y"),
        help="the pixel whose attention --explain shows for VLT (default: the mask's peak)",
    )
    add("--device", default="auto", help=cli.DEVICE_HELP)
    add("--precision", default="auto", help="float32, bfloat16 or float16 (default: the fastest safe one)")
    add(
        "--engine",
        default="auto",
        help="what runs an export: openvino (default, if installed) or onnxruntime",
    )
    arguments = parser.parse_intermixed_args(argv)

    from refseg_fast.data.image_files import is_named_as_image
    from refseg_fast.inference.prediction_files import Outputs, write_predictions
    from refseg_fast.inference.segmenter import load

    if is_named_as_image(arguments.checkpoint) and not Path(arguments.checkpoint).is_dir():
        raise InputError(
            f"{arguments.checkpoint} is an image, but the first argument is a model: "
            "give starter or a run folder, then the images, then the phrases"
        )
    images, texts = _images_and_texts(arguments.image, arguments.text, is_named_as_image)
    if not texts:
        raise InputError('there is no phrase: after the images, say what to segment, as in "dog on the left"')
    loading = {name: getattr(arguments, name) for name in ("device", "model", "precision", "engine")}
    # A wrong flag shows before the model loads.
    outputs = Outputs(**{field.name: getattr(arguments, field.name) for field in dataclasses.fields(Outputs)})
    segmenter = load(arguments.checkpoint, **loading)
    written = write_predictions(segmenter, images, texts, arguments.out, **vars(outputs), on_mask=_print_path)
    return 1 if written.broken_images else 0


def _images_and_texts(
    first: str, rest: list[str], is_image: Callable[[str], bool]
) -> tuple[list[str], list[str]]:
    """A plain word stays a phrase though a file has its name, unless it stands among folders."""
    images = [first]
    texts: list[str] = []
    for number, word in enumerate(rest, 1):
        before_phrases = not texts and number < len(rest)
        # Path's own methods fail on a long phrase.
        if os.path.exists(word):  # noqa: PTH110
            among_folders = before_phrases and Path(word).is_dir() and Path(first).is_dir()
            is_source = is_image(word) or "/" in word or among_folders or (before_phrases and "." in word)
        else:
            is_source = is_image(word) and before_phrases
        (images if is_source else texts).append(word)
    return images, texts


def _print_path(mask: Path) -> None:
    print(printable(str(mask)), flush=True)
