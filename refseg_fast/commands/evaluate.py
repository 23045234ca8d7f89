"""python -m refseg_fast.evaluate"""

import json
from collections.abc import Sequence
from typing import Any

from refseg_fast import cli

SPLIT_HELP = "one or several (default: the run's val_split, or all of a new file without splits)"


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.Parser(
        prog="python -m refseg_fast.evaluate",
        description="Scores a checkpoint, or a folder of any model's masks, against a dataset's masks.",
    )
    scored = parser.add_mutually_exclusive_group(required=True)
    scored.add_argument("checkpoint", nargs="?", help="a run folder or its model.safetensors")
    scored.add_argument("--masks", metavar="DIR", help="a folder with one <expression id>.png per expression")
    add = parser.add_argument
    add("--model", metavar="CLASS", help=cli.MODEL_HELP)
    add("--data", metavar="PATH", help="a dataset's folder or a JSON Lines file (default: the run's)")
    add("--dataset", help="refcoco, refcoco+, refcocog, refclef or referit (default: the run's)")
    add("--split_by", metavar="NAME", help="the partition: unc, umd, google or berkeley")
    add("--split", metavar="NAME", nargs="+", action="extend", default=[], help=SPLIT_HELP)
    add("--skip_broken", action="store_true", help="leave out, and count, missing or broken samples")
    add("--protocol", default="standard", help="from logits to masks: standard (default), vlt or lscm")
    add("--json", action="store_true", help="print one line of JSON per split")
    add("--results", metavar="FILE", help="write every expression's result to this new JSON Lines file")
    add("--shuffle_sentences", action="store_true", help="a control: ask with unrelated sentences")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--precision", default="float32", help="float32 (default), bfloat16 or float16")
    add("--batch_size", metavar="N", type=int, default=16, help="expressions at a time (default: 16)")
    add("--workers", metavar="N", type=int, help="loading processes (default: as suits the device)")
    options = vars(parser.parse_args(argv))
    formatted = json.dumps if options.pop("json") else _readable

    from refseg_fast.scoring import evaluate

    evaluate(**options, on_scores=lambda scores: print(formatted(scores), flush=True))


def _readable(scores: dict[str, Any]) -> str:
    from refseg_fast.scoring.scores import describe

    lines = [
        describe(scores),
        "  " + ", ".join(f"Pr@{x} {share:.4f}" for x, share in scores["precision"].items()),
    ]
    if scores.get("shuffled_sentences"):
        lines.append("  the sentences were shuffled")
    if overlap := scores.get("images_seen_in_training"):
        lines.append(f"  {overlap:,} of these images were also trained on")
    if paper := scores.get("published"):
        lines.append(
            f"  published {paper['metric'].replace('_iou', ' IoU')} {paper['value']:.4f}: "
            f"{paper['differences']}"
        )
    return "\n".join(lines)
