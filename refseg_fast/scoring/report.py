"""What the evaluate command does with its arguments."""

import argparse
import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from refseg_fast import devices
from refseg_fast.checkpoints import Checkpoint, load_checkpoint, model_file
from refseg_fast.data.datasets import DataConfig, open_split
from refseg_fast.data.records import Split
from refseg_fast.errors import InputError
from refseg_fast.files import write_atomically
from refseg_fast.scoring.evaluation import score_masks, score_model
from refseg_fast.scoring.published import published
from refseg_fast.scoring.scores import Result, describe, summarize
from refseg_fast.terminal import is_first_process, say
from refseg_fast.text import parsers


def evaluate(arguments: argparse.Namespace) -> None:
    results_file = Path(arguments.results) if arguments.results else None
    if results_file and (results_file.exists() or not results_file.parent.is_dir()):
        raise InputError(f"--results must be a new file in a folder that exists, and {results_file} is not")
    checkpoint = load_checkpoint(arguments.checkpoint) if arguments.checkpoint else None
    data = _data_config(arguments, checkpoint)
    # All are opened first, so that a wrong name shows at once.
    splits = [
        open_split(data, name, checkpoint.tokenizer.parser if checkpoint else parsers.RULES)
        for name in arguments.split
    ]
    lines = []
    with _process_device(arguments.device) as device:
        for split in splits:
            say(split.report(checkpoint.tokenizer.max_words if checkpoint else None))
            if checkpoint:
                results, details = _run_model(checkpoint, split, device, arguments)
            else:
                results, details = score_masks(Path(arguments.masks), split), {"masks": arguments.masks}
            scores = summarize(results, split.name, arguments.protocol)
            scores |= {"dataset": split.dataset, "partition": split.partition, "notes": split.notes} | details
            lines += [json.dumps({"split": split.name, **r._asdict(), "iou": r.iou}) + "\n" for r in results]
            if is_first_process():
                print(json.dumps(scores) if arguments.json else _readable(scores), flush=True)
        if results_file and is_first_process():
            write_atomically(results_file, "".join(lines))


def _data_config(arguments: argparse.Namespace, checkpoint: Checkpoint | None) -> DataConfig:
    """What is left unsaid is as it was in training."""
    config = DataConfig(**{name: getattr(arguments, name) for name in vars(DataConfig())})
    if checkpoint is None or (checkpoint.training.get("dataset") == "shapes" and not config.data):
        return config
    trained_on = checkpoint.training
    if config.data is None:
        # Paths of the training machine are in the run folder, and not in the file that people share.
        with contextlib.suppress(OSError, KeyError, TypeError, yaml.YAMLError):
            run = yaml.safe_load(model_file(arguments.checkpoint).with_name("config.yaml").read_bytes())
            config.data, config.skip_broken = run["data"], config.skip_broken or run["skip_broken"]
        if config.data is None:
            raise InputError(
                f"this model was trained on {trained_on.get('dataset')}: say where the data is with --data"
            )
    has_trained_dataset = trained_on.get("partition") and Path(config.data, trained_on["dataset"]).is_dir()
    if has_trained_dataset and config.dataset in (None, trained_on["dataset"]):
        config.dataset, config.split_by = trained_on["dataset"], config.split_by or trained_on["partition"]
    return config


@contextlib.contextmanager
def _process_device(name: str) -> Iterator[torch.device]:
    device = devices.pick_device(name)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield device
        return
    from accelerate import PartialState

    processes = PartialState(cpu=device.type == "cpu")
    yield processes.device
    processes.destroy_process_group()


def _run_model(
    checkpoint: Checkpoint, split: Split, device: torch.device, arguments: argparse.Namespace
) -> tuple[list[Result], dict[str, Any]]:
    checkpoint.model.to(device)
    results = score_model(
        checkpoint,
        split,
        protocol=arguments.protocol,
        batch_size=arguments.batch_size,
        precision=arguments.precision,
        workers=devices.default_workers(device) if arguments.workers is None else arguments.workers,
        shuffle_sentences=arguments.shuffle_sentences,
    )
    config = checkpoint.model.config
    return results, {
        "model": config.model,
        "backbone": config.backbone.name,
        "backbone_weights": config.backbone.weights,
        "seed": checkpoint.training.get("seed"),
        "dtype": arguments.precision,
        "batch_size": arguments.batch_size,
        "shuffled_sentences": arguments.shuffle_sentences,
        "images_seen_in_training": int(np.isin(split.image_keys, checkpoint.training_images).sum()),
        "published": published(checkpoint, split, arguments.protocol),
    }


def _readable(scores: dict[str, Any]) -> str:
    lines = [
        describe(scores),
        "  " + ", ".join(f"Pr@{x} {share:.4f}" for x, share in scores["precision"].items()),
    ]
    if scores.get("shuffled_sentences"):
        lines.append("  the sentences were shuffled")
    if seen := scores.get("images_seen_in_training"):
        lines.append(f"  {seen:,} of these images were also trained on")
    if paper := scores.get("published"):
        lines.append(
            f"  published {paper['metric'].replace('_iou', ' IoU')} {paper['value']:.4f}: "
            f"{paper['differences']}"
        )
    return "\n".join(lines)
