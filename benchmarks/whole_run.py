"""Times `train --preset small` against a plain PyTorch script, each from its start to its exit.

python -m benchmarks.whole_run DATA [--model lscm] [--plain-fifths 2]

DATA is a folder in the refer layout, with refcoco. Our side starts with an empty cache folder.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import report

TARGET = 3
# Two seeds of one recipe differ by up to this much mean IoU, on a few hundred expressions.
SAME_SCORE = 0.02


def timed(folder, *arguments):
    """The seconds that `python -m ARGUMENTS` takes, and its output."""
    environment, start = os.environ | {"REFSEG_FAST_CACHE": str(folder / "cache")}, time.perf_counter()
    command = [sys.executable, "-m", *map(str, arguments)]
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    return time.perf_counter() - start, output


def main():
    flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    flags.add_argument("data", type=Path)
    flags.add_argument("--model", choices=["vlt", "lscm"], default="vlt")
    flags.add_argument(
        "--plain-fifths",
        type=int,
        choices=range(1, 6),
        default=5,
        help="stops the script after this many fifths, and counts the others as its quickest",
    )
    asked = flags.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), ["--model", asked.model]
        ours, _ = timed(
            folder,
            "refseg_fast.train",
            *model,
            "--preset",
            "small",
            "--data",
            asked.data,
            "--out",
            folder / "run",
        )
        our_score = json.loads((folder / "run/metrics.json").read_text())["mean_iou"]
        print(f"Ours: {ours:.1f} s, mean IoU {our_score:.3f}", flush=True)
        plain, output = timed(
            folder, "benchmarks.plain_training", asked.data, folder, *model, "--fifths", asked.plain_fifths
        )
    fifths = [json.loads(line) for line in output.splitlines()]
    print(f"Plain: {plain:.1f} s for {len(fifths)}/5 of the steps, mean IoU {fifths[-1]['mean_iou']:.3f}")
    plain += (5 - len(fifths)) * min(fifth["seconds"] for fifth in fifths)
    work = f"{asked.model.upper()} small, the whole command"
    work += "" if len(fifths) == 5 else f" (eager estimated from {len(fifths)}/5 of its steps)"
    row = {"section": "Training", "work": work, "seconds": {"ours": ours, "eager": plain}, "target": TARGET}
    print(report.markdown([row]))
    if our_score < fifths[-1]["mean_iou"] - SAME_SCORE:
        sys.exit("Our score is lower, so the times do not compare.")


if __name__ == "__main__":
    main()
