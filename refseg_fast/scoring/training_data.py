"""What a checkpoint knows of the data that it was trained on."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import yaml

from refseg_fast.checkpoints import Checkpoint, model_file, read_description, read_state
from refseg_fast.data.datasets import DataConfig, open_source, open_split
from refseg_fast.data.division import Division
from refseg_fast.data.formats import FORMATS
from refseg_fast.errors import InputError
from refseg_fast.settings import Settings, user_path


def run_settings(path: str | Path) -> Settings:
    """Those of the config.yaml beside the checkpoint, if any: the file that people share holds no paths."""
    val_split = read_description(path)["training"].get("val_split")
    with contextlib.suppress(InputError):
        # Of 0.1.0's files, the best weights alone name their split.
        val_split = val_split or read_state(path, "scores").get("split")
    stored = {"val_split": val_split} if isinstance(val_split, str) else {}
    with contextlib.suppress(OSError, ValueError, yaml.YAMLError):
        if isinstance(run := yaml.safe_load(model_file(path).with_name("config.yaml").read_bytes()), dict):
            return run | stored
    return stored


def with_training_data(config: DataConfig, checkpoint: Checkpoint, run: Settings) -> DataConfig:
    """What is left unsaid is as it was in training."""
    dataset, partition = checkpoint.training.get("dataset"), checkpoint.training.get("partition")
    if config.data is None:
        if dataset == "shapes":
            return config
        if not run.get("data"):
            raise InputError(f"this model was trained on {dataset}: say where the data is with --data")
        skip_broken = config.skip_broken or bool(run.get("skip_broken"))
        config = dataclasses.replace(config, data=run["data"], skip_broken=skip_broken)
    if isinstance(config.data, list):
        dataset, partition = config.dataset or run.get("dataset"), config.split_by or run.get("split_by")
        return dataclasses.replace(config, dataset=dataset, split_by=partition)
    path = user_path(config.data, "data")
    is_there = path.is_dir() and any(dataset in reader.datasets_at(path) for reader in FORMATS)
    if is_there and (config.dataset or str(dataset)).lower() == str(dataset).lower():
        return dataclasses.replace(config, dataset=dataset, split_by=config.split_by or partition)
    return config


def run_division(training: dict[str, Any]) -> Division:
    """The rule by which the run's data is divided. 0.1.0 had one rule, and did not store it."""
    return training.get("division", "by_name")


def lacks_splits(config: DataConfig) -> bool:
    sources = map(open_source, config.each())
    return all(source is not None and not source.has_splits() for source in sources)


def is_training_file(config: DataConfig, checkpoint: Checkpoint) -> bool:
    """For a dataset without splits. The content decides, as files are moved, renamed and corrected."""
    training, known, parser = checkpoint.training, checkpoint.training_images, checkpoint.tokenizer.parser
    whole = open_split(config, "all", parser, "whole")
    if not whole.count_among(known) or len(set(whole.pixel_keys.tolist())) < 2:
        return False
    train = open_split(config, "train", parser, run_division(training), made=True)
    seen, sources = train.count_among(known), training.get("sources", [training])
    if any(train.dataset == source.get("dataset") for source in sources) and 2 * seen > train.image_count:
        return True
    if "fingerprint" in training:
        return any(train.fingerprint == source.get("fingerprint") for source in sources)
    # 0.1.0 stored the images alone.
    return seen == train.image_count and whole.count_among(known) < whole.image_count
