"""Trains the starter model, and puts it in the package.

    python -m starter.train DATA

DATA holds refer/, refcoco-more/train.jsonl and coco/, as docs/starter.md describes.
"""

import argparse
from pathlib import Path

from refseg_fast import cli

RECIPE = {"one_per_object": True, "epochs": 30, "views": 3, "validations": 3}
DOUBT = 1.0
"""Taken from the presence logit, as four in five training phrases are present. On held-out photos, that
empties more masks of absent names, and no more of present ones."""
LEFT_OUT = ("bear", "bicycle", "bus", "cat", "couch", "elephant", "laptop", "pizza", "toilet", "umbrella")
"""For a second run, which shows how the starter does on kinds of object that it was never asked for."""


def main() -> None:
    parser = cli.Parser(
        prog="python -m starter.train",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--out", type=Path, default=Path("runs/starter"), help="the run folder")
    parser.add_argument("--epochs", type=int, default=RECIPE["epochs"])
    parser.add_argument(
        "--leave_out",
        action="store_true",
        help="train without ten categories, and leave the package as it is",
    )
    arguments = parser.parse_args()

    from refseg_fast.training import train
    from starter.table import write_table

    table = arguments.out.with_name(f"{arguments.out.name}.jsonl")
    table.parent.mkdir(parents=True, exist_ok=True)
    write_table(arguments.data, table, LEFT_OUT if arguments.leave_out else ())
    result = train(data=table, out=arguments.out, preset="base", recipe=RECIPE | {"epochs": arguments.epochs})
    if not (result.stopped_by or arguments.leave_out):
        pack(result.folder, arguments.data)


def pack(run: Path, data: Path) -> None:
    from refseg_fast import open_dataset
    from refseg_fast.checkpoints import LAST_FILE, STARTER_FILE, load_checkpoint, save_checkpoint

    # The last weights: 250 validation phrases are too few to tell the last epochs apart.
    checkpoint = load_checkpoint(run / LAST_FILE)
    checkpoint.model.state_dict()["additions.presence.2.bias"].sub_(DOUBT)
    # With this, `evaluate starter --data coco` scores only the photos that were held out.
    coco = open_dataset(data / "coco", split="train", made=True).split
    checkpoint.training["sources"] = [{"dataset": coco.dataset, "fingerprint": coco.fingerprint}]
    checkpoint.training["dataset"] = "samples of RefCOCO and COCO"
    save_checkpoint(STARTER_FILE, checkpoint)
    print(f"Wrote {STARTER_FILE}")


if __name__ == "__main__":
    cli.run(main, memory_remedy="close other programs")
