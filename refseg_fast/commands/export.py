"""python -m refseg_fast.export"""

import argparse
from collections.abc import Sequence

from refseg_fast import cli
from refseg_fast.terminal import printable


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.Parser(
        prog=cli.program("export"),
        description="Writes a model as ONNX graphs with its tokenizer, and checks them against the original.",
        epilog="Example: %(prog)s runs/vlt-tiny --out exported",
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("checkpoint", help="starter, a run folder or its model.safetensors")
    add("--out", metavar="DIR", required=True, help="the folder to write, which must be new or empty")
    add("--model", metavar="CLASS", help=cli.MODEL_HELP)
    add("--int8", action="store_true", help="compute in 8 bits, and print the mean IoU before and after")
    add = parser.add_argument_group("with --int8").add_argument
    add("--data", metavar="PATH", nargs="+", help="datasets' files or folders (default: the run's)")
    add("--dataset", help=cli.DATASET_HELP)
    add("--split_by", metavar="NAME", help=cli.SPLIT_BY_HELP)
    add("--skip_broken", action="store_true", help="leave out missing or broken samples")
    add("--train_split", metavar="NAME", help="the split to calibrate on (default: the run's, or train)")
    add("--val_split", metavar="NAME", help="the split to score on (default: the run's, or val)")
    add("--made", action="store_true", help=cli.MADE_HELP)
    add("--max_loss", metavar="IOU", type=float, help="the most mean IoU that it may cost (default: 0.01)")
    options = vars(parser.parse_args(argv))

    from refseg_fast.exporting import export

    report = export(**options)
    print(f"In float32, the logits differ from the model's by at most {report.difference:.1e} of the largest")
    if report.iou_before is not None:
        print(f"Mean IoU: {report.iou_before:.4f} before, {report.iou_after:.4f} in int8")
    print(printable(f"Wrote {report.folder}"))
