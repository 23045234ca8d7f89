"""An evaluation from start to finish."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import yaml

from refseg_fast import devices
from refseg_fast.checkpoints import Checkpoint, load_checkpoint, model_file
from refseg_fast.data.datasets import DataConfig, open_split
from refseg_fast.data.records import Split
from refseg_fast.errors import InputError
from refseg_fast.files import write_atomically
from refseg_fast.inference.logits import DEFAULT_BATCH_SIZE
from refseg_fast.models.registry import ModelChoice
from refseg_fast.scoring.evaluation import score_masks, score_model
from refseg_fast.scoring.published import published
from refseg_fast.scoring.scores import Result, summarize
from refseg_fast.settings import from_settings, require_at_least, take_settings
from refseg_fast.terminal import is_first_process, say
from refseg_fast.text import parsers

Scores = dict[str, Any]


@dataclass(kw_only=True)
class ScoringConfig:
    protocol: Literal["standard", "vlt", "lscm"] = "standard"
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    batch_size: int = DEFAULT_BATCH_SIZE
    workers: int | None = None
    shuffle_sentences: bool = False

    def __post_init__(self) -> None:
        require_at_least(1, self, "", "batch_size")
        require_at_least(0, self, "", "workers")


def evaluate(
    checkpoint: str | Path | None = None,
    *,
    masks: str | Path | None = None,
    model: ModelChoice | None = None,
    split: str | Sequence[str] = "val",
    results: str | Path | None = None,
    device: str = "auto",
    on_scores: Callable[[Scores], None] | None = None,
    **settings: Any,
) -> list[Scores]:
    """Each split's scores, as `evaluate --json` prints them. The keywords are the command's flags.

    `on_scores` gets each split's as soon as they are known, in the first process alone.
    """
    data = from_settings(DataConfig, take_settings(DataConfig, settings))
    config = from_settings(ScoringConfig, settings)
    if bool(checkpoint) == bool(masks):
        raise InputError("give either a checkpoint or a folder of masks")
    if results and (Path(results).exists() or not Path(results).parent.is_dir()):
        raise InputError(f"--results must be a new file in a folder that exists, and {results} is not")
    loaded, parser, max_words = None, parsers.RULES, None
    if checkpoint:
        loaded = load_checkpoint(checkpoint, model)
        data = _with_training_data(data, loaded, checkpoint)
        parser, max_words = loaded.tokenizer.parser, loaded.tokenizer.max_words
    # All are opened first, so that a wrong name shows at once.
    splits = [open_split(data, name, parser) for name in ([split] if isinstance(split, str) else split)]
    all_scores, lines = [], []
    with _process_device(device) as chosen_device:
        for samples in splits:
            say(samples.report(max_words))
            if loaded:
                each, details = _run_model(loaded, samples, chosen_device, config)
            else:
                each, details = score_masks(Path(str(masks)), samples), {"masks": str(masks)}
            scores = summarize(each, samples.name, config.protocol)
            scores |= {"dataset": samples.dataset, "partition": samples.partition, "notes": samples.notes}
            all_scores.append(scores | details)
            lines += [json.dumps({"split": samples.name, **r._asdict(), "iou": r.iou}) + "\n" for r in each]
            if on_scores and is_first_process():
                on_scores(all_scores[-1])
        if results and is_first_process():
            write_atomically(Path(results), "".join(lines))
    return all_scores


def _with_training_data(config: DataConfig, checkpoint: Checkpoint, path: str | Path) -> DataConfig:
    """What is left unsaid is as it was in training."""
    if checkpoint.training.get("dataset") == "shapes" and not config.data:
        return config
    trained_on = checkpoint.training
    if config.data is None:
        # Paths of the training machine are in the run folder, and not in the file that people share.
        with contextlib.suppress(OSError, KeyError, TypeError, yaml.YAMLError):
            run = yaml.safe_load(model_file(path).with_name("config.yaml").read_bytes())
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

    processes = PartialState(cpu=device.type == "cpu", timeout=devices.WAIT_FOR_OTHERS)
    yield processes.device
    processes.destroy_process_group()


def _run_model(
    checkpoint: Checkpoint, split: Split, device: torch.device, config: ScoringConfig
) -> tuple[list[Result], dict[str, Any]]:
    checkpoint.model.place(device)
    if config.workers is None:
        config.workers = devices.default_workers(device)
    results = score_model(checkpoint, split, **vars(config))
    model = checkpoint.model.config
    return results, {
        "model": model.model,
        "backbone": model.backbone.name,
        "backbone_weights": model.backbone.weights,
        "seed": checkpoint.training.get("seed"),
        "dtype": config.precision,
        "batch_size": config.batch_size,
        "shuffled_sentences": config.shuffle_sentences,
        "images_seen_in_training": split.count_among(checkpoint.training_images),
        "published": published(checkpoint, split, config.protocol),
    }
