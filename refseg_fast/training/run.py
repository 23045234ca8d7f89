"""A training run from start to finish."""

import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import broadcast_object_list
from PIL import Image

from refseg_fast import devices, ops
from refseg_fast.checkpoints import load_checkpoint, read_description
from refseg_fast.data.datasets import open_split
from refseg_fast.data.parsers import clean_text
from refseg_fast.data.records import Split
from refseg_fast.files import write_png
from refseg_fast.scoring.scores import describe
from refseg_fast.terminal import printable, say
from refseg_fast.training.config import TrainConfig
from refseg_fast.training.run_folder import RunFolder
from refseg_fast.training.samples import draw_samples
from refseg_fast.training.starting_point import choose_parser, starting_point
from refseg_fast.training.trainer import Trainer

ACCELERATE_PRECISIONS = {"float32": "no", "bfloat16": "bf16", "float16": "fp16"}


def train(config: TrainConfig) -> int:
    """Returns the exit code: 0, or 128 plus the signal that stopped the run."""
    device = devices.pick_device(config.device, insist_on_gpu=True)
    precision = devices.fastest_precision(device) if config.precision == "auto" else config.precision
    accelerator = _accelerator(device, precision)
    resumed = RunFolder(Path(config.out)) if config.resume and config.out else None
    if not resumed:
        RunFolder.check_free(config.out)
    processes = f", {accelerator.num_processes} processes" if accelerator.num_processes > 1 else ""
    say(f"Device    {devices.describe(accelerator.device)}{processes}")
    say(f"Precision {precision}")
    say(f"Backend   {_backend(config, accelerator.device, precision)}")

    parser = read_description(resumed.state_file)["parser"] if resumed else choose_parser(config)
    # The first process prepares and downloads, and the others find that in the cache.
    with accelerator.local_main_process_first():
        train_split, val_split = (
            open_split(config, name, parser) for name in (config.train_split, config.val_split)
        )
        for split in (train_split, val_split):
            say(f"Data      {split.report(config.text.max_words)}")
        checkpoint = (
            load_checkpoint(resumed.state_file) if resumed else starting_point(config, train_split, parser)
        )
    if shared := int(np.isin(val_split.image_keys, checkpoint.training_images).sum()):
        say(
            f"Data      {shared:,} of the {val_split.image_count:,} images of {val_split.name} are also "
            "trained on"
        )

    accelerator.wait_for_everyone()
    folder = (
        resumed
        or broadcast_object_list([RunFolder.create(config) if accelerator.is_main_process else None])[0]
    )
    trainer = Trainer(config, accelerator, checkpoint, train_split, val_split, folder)
    trained = sum(parameter.numel() for parameter in checkpoint.model.parameters() if parameter.requires_grad)
    say(f"Model     {config.model}, {config.preset} preset, {trained / 1e6:.2f}M trained parameters")
    passes = f" in {trainer.passes} passes" if trainer.passes > 1 else ""
    say(
        f"Run       {folder.path}: steps {trainer.step:,} to {trainer.last_step:,}, "
        f"of {config.recipe.batch_size} expressions{passes}"
    )
    if accelerator.is_main_process:
        folder.write_config(config)
        folder.write_metrics()
        draw_samples(folder.path / "data.png", train_split)

    stopped_by = trainer.run()
    if stopped_by:
        say(
            f"Saved step {trainer.step:,}. Continue with:\n  "
            f"{_command('train', '--resume', '--out', str(folder.path))}"
        )
    elif accelerator.is_main_process:
        _show_result(folder, val_split, accelerator.device)
    accelerator.end_training()
    return 128 + stopped_by if stopped_by else 0


def _accelerator(device: torch.device, precision: str) -> Accelerator:
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    # Buffers are broadcast before scoring, not at every step.
    handlers = [DistributedDataParallelKwargs(broadcast_buffers=False)]
    return Accelerator(
        cpu=device.type == "cpu", mixed_precision=ACCELERATE_PRECISIONS[precision], kwargs_handlers=handlers
    )


def _backend(config: TrainConfig, device: torch.device, precision: str) -> str:
    width = config.vlt.channels if config.model == "vlt" else config.lscm.channels
    words = torch.empty(1, config.text.max_words, width, dtype=devices.DTYPES[precision], device=device)
    calls: dict[str, tuple[torch.Tensor, ...]] = {"query_attention": (words, words, words)}
    if config.model == "lscm":
        calls = {
            "gather": (words, words),
            "propagate": (words, words, words),
            "distribute": (words.float(), words),
        }
    backends = {name: ops.backend_for(name, *inputs) for name, inputs in calls.items()}
    if len(set(backends.values())) == 1:
        return f"{backends.popitem()[1]} ({', '.join(calls)})"
    return ", ".join(f"{backend} ({name})" for name, backend in backends.items())


def _show_result(folder: RunFolder, val: Split, device: torch.device) -> None:
    best = load_checkpoint(folder.path)
    best.model.to(device)
    draw_samples(folder.path / "samples.png", val, best)
    scene = val.scene(0)
    example = Path(scene.name)
    if val.dataset == "shapes":
        example = folder.path / "example.png"
        write_png(example, Image.fromarray(scene.image()))
    scores = folder.best_scores() or {}
    print(f"Best, at step {scores['step']:,}: {describe(scores)}")
    phrase = clean_text(scene.expressions[0].text).lstrip("-")
    print(printable(f"Try it:\n  {_command('predict', str(folder.path), str(example), phrase)}"))


def _command(name: str, *arguments: str) -> str:
    python = "python" if shutil.which("python") == sys.executable else sys.executable
    return shlex.join([python, "-m", f"refseg_fast.{name}", *arguments])
