"""A training run from start to finish."""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.utils import broadcast_object_list
from PIL import Image

from refseg_fast import devices, ops
from refseg_fast.checkpoints import load_checkpoint, read_description, read_state
from refseg_fast.data.long_phrases import report_cut_pieces
from refseg_fast.data.records import Split
from refseg_fast.data.run_splits import open_run_splits
from refseg_fast.errors import InputError
from refseg_fast.files import write_png
from refseg_fast.models.registry import MODELS
from refseg_fast.scoring.training_data import run_division
from refseg_fast.terminal import say
from refseg_fast.training.config import TrainConfig
from refseg_fast.training.resolve import resolve_config
from refseg_fast.training.run_folder import STATE_FILE, RunFolder
from refseg_fast.training.samples import draw_samples
from refseg_fast.training.starting_point import choose_division, choose_parser, starting_point
from refseg_fast.training.trainer import Trainer

ACCELERATE_PRECISIONS = {"float32": "no", "bfloat16": "bf16", "float16": "fp16"}


class TrainingResult(NamedTuple):
    """What `train` returns."""

    folder: Path
    """The run folder, which `refseg_fast.load` opens."""
    step: int
    """The last step that was taken."""
    scores: dict[str, Any] | None
    """The best weights' validation scores, as in metrics.json. None in every process but the first."""
    stopped_by: int = 0
    """The signal that stopped the run early, or 0."""
    example: tuple[Path, str] | None = None
    """An image and a phrase to try the finished model on."""


def train(**settings: Any) -> TrainingResult:
    """Does what the `train` command does.

    Args:
        **settings: The keys of a YAML file: a flag such as `--lscm.alpha 0.3` is `lscm={"alpha": 0.3}`.
            `model` may be a class of your own.

    Returns:
        The run's folder, its last step and its best scores. Ctrl-C saves the state and returns too.

    Examples:
        >>> from refseg_fast.training import train
        >>> run = train(model="lscm", lscm={"alpha": 0.3}, max_steps=2, device="cpu")
        >>> run.folder.name, run.step
        ('lscm-tiny', 2)
    """
    return run_training(resolve_config(settings))


def run_training(config: TrainConfig) -> TrainingResult:
    device = devices.pick_device(config.run.device, insist_on_gpu=True)
    precision = _precision(config, device)
    accelerator = _accelerator(config, device, precision)
    with contextlib.ExitStack() as ownership:
        result = _train(config, accelerator, precision, ownership)
    accelerator.end_training()
    return result


def _train(
    config: TrainConfig, accelerator: Accelerator, precision: str, ownership: contextlib.ExitStack
) -> TrainingResult:
    run = config.run
    resumed = RunFolder(Path(run.out)) if run.resume and run.out else None
    if resumed and accelerator.is_main_process:
        # Before the state is read, which its owner could still replace.
        ownership.enter_context(resumed.owned())
    elif run.out and not resumed:
        RunFolder(Path(run.out)).check_free()
    accelerator.wait_for_everyone()
    processes = f", {accelerator.num_processes} processes" if accelerator.num_processes > 1 else ""
    say(f"Device    {devices.describe(accelerator.device)}{processes}")
    say(f"Precision {precision}")
    if backend := _backend(config, accelerator.device, precision):
        say(f"Backend   {backend}")

    stored = read_description(resumed.state_file) if resumed else None
    parser = stored["parser"] if stored else choose_parser(config)
    # The first process prepares and downloads, and the others find that in the cache.
    with accelerator.local_main_process_first():
        division = run_division(stored["training"]) if stored else choose_division(config)
        train_split, val_split, lines = open_run_splits(
            config.data, (run.train_split, run.val_split), parser, division, config.model.text.max_words
        )
        for line in lines:
            say(f"Data      {line}")
        checkpoint = (
            load_checkpoint(resumed.state_file, config.model.architecture)
            if resumed
            else starting_point(config, train_split, parser)
        )
    for split in (train_split, val_split):
        report_cut_pieces(split, checkpoint.tokenizer)
    checkpoint.training["division"] = division
    if shared := val_split.count_among(checkpoint.training_images):
        say(
            f"Data      {shared:,} of the {val_split.image_count:,} images of {val_split.name} are also "
            "trained on"
        )

    accelerator.wait_for_everyone()
    created = None
    if not resumed and accelerator.is_main_process:
        created = ownership.enter_context(RunFolder.create(config).owned())
        # Another run may have come and gone while this one prepared.
        created.check_free()
    folder = resumed or broadcast_object_list([created])[0]
    trainer = Trainer(config, accelerator, checkpoint, train_split, val_split, folder, precision)
    trained = sum(parameter.numel() for parameter in checkpoint.model.parameters() if parameter.requires_grad)
    say(f"Model     {config.model.model}, {run.preset} preset, {trained / 1e6:.2f}M trained parameters")
    passes = f" in {trainer.passes} passes" if trainer.passes > 1 else ""
    say(
        f"Run       {folder.path}: steps {trainer.step:,} to {trainer.last_step:,}, "
        f"of {config.recipe.batch_size} expressions{passes}"
    )
    if accelerator.is_main_process:
        folder.write_config(config)
        folder.write_metrics()
        draw_samples(folder.path / "data.png", train_split)

    stopped_by, scores, example = trainer.run(), None, None
    if accelerator.is_main_process:
        scores = folder.best_scores()
        if not stopped_by:
            best = load_checkpoint(folder.path, config.model.architecture)
            best.model.place(accelerator.device)
            draw_samples(folder.path / "samples.png", val_split, best)
            example = _example(folder, val_split)
    return TrainingResult(folder.path, trainer.step, scores, stopped_by, example)


def _precision(config: TrainConfig, device: torch.device) -> str:
    run = config.run
    if run.precision == "auto":
        return devices.fastest_precision(device)
    if run.precision != "float16" or device.type != "cpu":
        return run.precision
    # A run from a GPU, or from 0.1.0, which said float16 on a CPU and trained in float32.
    if run.resume and read_state(Path(str(run.out), STATE_FILE), "config")["precision"] == "float16":
        return "float32"
    raise InputError("precision float16 needs a GPU: on a CPU, pass --precision bfloat16 or float32")


def _accelerator(config: TrainConfig, device: torch.device, precision: str) -> Accelerator:
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    backbone = config.model.backbone
    # Some of timm's networks, such as HRNet, have layers that no feature map depends on.
    may_idle = config.model.model not in MODELS or not (backbone.frozen or backbone.name == "tiny")
    may_idle |= config.model.text.is_pretrained and not config.model.text.frozen
    handlers = [
        # Buffers are broadcast before scoring, not at every step.
        DistributedDataParallelKwargs(broadcast_buffers=False, find_unused_parameters=may_idle),
        InitProcessGroupKwargs(timeout=devices.WAIT_FOR_OTHERS),
    ]
    try:
        return Accelerator(
            cpu=device.type == "cpu",
            mixed_precision=ACCELERATE_PRECISIONS[precision],
            kwargs_handlers=handlers,
        )
    except ValueError as error:
        if "already been initialized" not in str(error):
            raise
        raise InputError(
            "this process has trained with another device or precision: use those, or start a new process"
        ) from error


def _backend(config: TrainConfig, device: torch.device, precision: str) -> str:
    like = torch.empty(0, dtype=devices.DTYPES[precision], device=device)
    calls = config.model.architecture.operator_calls(config.model, like)
    backends = {name: ops.backend_for(name, *inputs) for name, inputs in calls.items()}
    if len(set(backends.values())) == 1:
        return f"{backends.popitem()[1]} ({', '.join(calls)})"
    return ", ".join(f"{backend} ({name})" for name, backend in backends.items())


def _example(folder: RunFolder, val: Split) -> tuple[Path, str]:
    scene = val.scene(0)
    image = Path(scene.name)
    if val.dataset == "shapes":
        image = folder.path / "example.png"
        write_png(image, Image.fromarray(scene.image()))
    return image, scene.expressions[0].sentence.text
