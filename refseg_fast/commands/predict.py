"""python -m refseg_fast.predict"""

from collections.abc import Sequence
from pathlib import Path

from refseg_fast import cli
from refseg_fast.terminal import printable


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.Parser(
        prog="python -m refseg_fast.predict",
        description="Segments what each phrase names. "
        "Writes a mask at the image's own size and an overlay to "
        "look at, and prints each mask's path.",
    )
    add = parser.add_argument
    add("checkpoint", help="a run folder or its model.safetensors")
    add("image", type=Path, help="an image, or a folder of them")
    add("text", nargs="+", help='one or more phrases, each in quotes: "dog on the left"')
    add("--model", metavar="CLASS", help=cli.MODEL_HELP)
    add("--out", metavar="DIR", type=Path, default=Path("predictions"), help="(default: predictions)")
    add("--rle", action="store_true", help="also write each mask as COCO run-length JSON")
    add("--explain", action="store_true", help="also draw what the model attended to")
    add(
        "--point",
        nargs=2,
        type=int,
        metavar=("X", "Y"),
        help="the pixel whose attention --explain shows for VLT (default: the mask's peak)",
    )
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    arguments = parser.parse_intermixed_args(argv)

    from refseg_fast.inference.prediction_files import write_predictions
    from refseg_fast.inference.segmenter import load

    segmenter = load(arguments.checkpoint, arguments.device, model=arguments.model)
    options = {name: getattr(arguments, name) for name in ("out", "rle", "explain", "point")}
    written = write_predictions(segmenter, arguments.image, arguments.text, **options, on_mask=_print_path)
    return 1 if written.broken_images else 0


def _print_path(mask: Path) -> None:
    print(printable(str(mask)), flush=True)
