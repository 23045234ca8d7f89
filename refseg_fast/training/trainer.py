"""The training loop."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor

from refseg_fast import devices
from refseg_fast.checkpoints import Checkpoint, load_checkpoint
from refseg_fast.data.batches import ScoringBatches, TrainingBatches, loading
from refseg_fast.data.fingerprints import content_key
from refseg_fast.data.records import Split
from refseg_fast.data.sampling import TrainingPlan
from refseg_fast.errors import InputError
from refseg_fast.scoring.evaluation import score_model
from refseg_fast.scoring.scores import describe, summarize
from refseg_fast.terminal import progress, say
from refseg_fast.training.config import TrainConfig
from refseg_fast.training.curves import Curves
from refseg_fast.training.feature_cache import open_feature_caches
from refseg_fast.training.objective import build_optimizer
from refseg_fast.training.run_folder import RunFolder
from refseg_fast.training.step import TrainingStep

# More than this in one pass gains no speed, and at the papers' sizes needs too much memory.
LARGEST_PAPER_PASS = {"cpu": 8, "cuda": 32}
# Reading the loss makes the host wait for a GPU.
STEPS_BETWEEN_CHECKS = {"cpu": 1, "cuda": 10}


class Trainer:
    def __init__(
        self,
        config: TrainConfig,
        accelerator: Accelerator,
        checkpoint: Checkpoint,
        train: Split,
        val: Split,
        folder: RunFolder,
        precision: str,
    ) -> None:
        self.config, self.accelerator, self.checkpoint = config, accelerator, checkpoint
        self.val, self.folder, self.device = val, folder, accelerator.device
        recipe = config.recipe
        self.plan = TrainingPlan(
            train, recipe.batch_size, recipe.expressions_per_image, recipe.one_per_object, config.run.seed
        )
        self.length = config.schedule_length(self.plan.steps_per_epoch)
        self.last_step = min(self.length, config.run.max_steps or self.length)
        per_process = -(-recipe.batch_size // accelerator.num_processes)
        largest = LARGEST_PAPER_PASS[self.device.type] if config.run.preset == "paper" else per_process
        self.passes = min(config.run.accumulate or -(-per_process // largest), per_process)
        self.workers = (
            devices.default_workers(self.device) if config.run.workers is None else config.run.workers
        )

        model = checkpoint.model.to(self.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        optimizer = build_optimizer(model, recipe)
        self.step = 0
        self.data_key = content_key(
            train.image_keys.tobytes() + train.expression_objects.tobytes() + train.word_counts.tobytes()
        )
        if config.run.resume:
            self._restore(optimizer, train)
        checkpoint.training |= {"fingerprint": train.fingerprint, "val_split": val.name}
        self.features, self.val_features = open_feature_caches(config, model, precision, train, val)
        self.take_step = TrainingStep(config, accelerator, model, optimizer, self.passes, self.features)
        self.saved_step = self.step

    def run(self) -> int:
        """Trains to the last step. Returns the signal that stopped it early, or 0."""
        config, accelerator = self.config, self.accelerator
        steps = range(self.step, self.last_step)
        planned = self.plan.micro_batches(
            steps, self.passes, accelerator.process_index, accelerator.num_processes
        )
        batches = TrainingBatches(
            self.plan.split,
            self.checkpoint.tokenizer,
            config.model.image_size,
            config.recipe.augment,
            self.take_step.needs_full_width,
            config.recipe.views,
            cached=self.features.views if self.features else None,
            mask_stride=config.recipe.loss_stride,
        )
        with (
            _catching_stop_signals() as signals,
            loading(batches, planned, self.workers, self.device) as loaded,
            Curves(self.folder.path if accelerator.is_main_process else None, self.step) as curves,
            progress("Training", self.last_step, self.step) as advance,
        ):
            self._save()
            self._score_the_best_again()
            if config.run.init and self.step == 0:
                self._validate(curves)
            losses, checked_at = [], time.monotonic()
            for _ in steps:
                learning_rate = config.recipe.learning_rate_at(self.step, self.length)
                losses.append(self.take_step(self.step, learning_rate, loaded))
                self.step += 1
                validates = self._validation_is_due()
                if not validates and self.step % STEPS_BETWEEN_CHECKS[self.device.type]:
                    continue
                loss, stop, save_is_due = self._synchronize(torch.stack(losses).mean(), signals)
                speed = len(losses) * config.recipe.batch_size / (time.monotonic() - checked_at)
                advance(len(losses), curves.add_steps(self.step, len(losses), loss, speed, learning_rate))
                if validates:
                    self._validate(curves)
                if validates or stop or save_is_due:
                    self._save()
                if stop and self.step < self.last_step:
                    return stop
                losses, checked_at = [], time.monotonic()
        return 0

    def _validation_is_due(self) -> bool:
        count = self.config.recipe.validations
        before, now = ((step * count) // self.length for step in (self.step - 1, self.step))
        return now > before or self.step == self.last_step

    def _synchronize(self, loss: Tensor, signals: list[int]) -> tuple[float, int, bool]:
        """The global loss, a stop signal that any process got, and whether any timer asks for a save."""
        due = time.monotonic() - self.saved_at >= 60 * self.config.run.save_minutes
        flags = loss.new_tensor([signal.SIGINT in signals, signal.SIGTERM in signals, due])
        mean_loss, interrupted, terminated, due = self.accelerator.reduce(
            torch.cat([loss[None], flags]), "mean"
        ).tolist()
        if not np.isfinite(mean_loss):
            raise self._diverged("the loss")
        return mean_loss, signal.SIGTERM if terminated else signal.SIGINT if interrupted else 0, due > 0

    def _diverged(self, what: str) -> InputError:
        return InputError(
            f"{what} is not finite at step {self.step}; "
            f"the files in {self.folder.path} are still those of step "
            f"{self.saved_step}. Try a lower --recipe.learning_rate, or --precision float32"
        )

    def _check_weights(self) -> None:
        if not torch.stack([t.isfinite().all() for t in self.checkpoint.model.state_dict().values()]).all():
            raise self._diverged("a weight")

    def _validate(self, curves: Curves) -> None:
        if dist.is_initialized():
            # Each process has batch-norm statistics of its own, and the first one's are saved.
            for buffer in self.checkpoint.model.buffers():
                dist.broadcast(buffer, 0)
        self._check_weights()
        scores = self._score(self.checkpoint)
        curves.add_scores(self.step, scores)
        say(f"Step {self.step:,} {describe(scores)}")
        if self.accelerator.is_main_process:
            best = self.folder.best_scores()
            if best is None or scores["mean_iou"] > best["mean_iou"]:
                self.checkpoint.training["step"] = self.step
                self.folder.save_best(self.checkpoint, scores, self.val.fingerprint)

    def _score_the_best_again(self) -> None:
        """A score on other validation data cannot be the one to beat."""
        if not self.config.run.resume or not self.folder.best_is_stale(self.val.fingerprint):
            return
        best = load_checkpoint(self.folder.path, self.config.model.architecture)
        best.model.place(self.device)
        scores = self._score(best)
        say(f"Best so far, on the validation data as it is now, {describe(scores)}")
        if self.accelerator.is_main_process:
            best.training = self.checkpoint.training | {"step": best.training["step"]}
            self.folder.save_best(best, scores, self.val.fingerprint)

    def _score(self, checkpoint: Checkpoint) -> dict[str, Any]:
        options: dict[str, Any] = {}
        if (features := self.val_features) and checkpoint is self.checkpoint:
            size = self.config.model.image_size
            batches = ScoringBatches(self.val, checkpoint.tokenizer, size, cached=features.views)
            options = {"batches": batches, "logits_of": features.coarse_logits}
        results = score_model(checkpoint, self.val, workers=self.workers, **options)
        return summarize(results, self.val.name, "standard")

    def _save(self) -> None:
        self._check_weights()
        if self.accelerator.is_main_process:
            scaler = self.accelerator.scaler
            self.checkpoint.training["step"] = self.step
            state = {
                "config": self.config.settings(),
                "data": self.data_key,
                "scaler": scaler.state_dict() if scaler else None,
            }
            self.folder.save_state(self.checkpoint, self.take_step.optimizer, state)
        self.saved_step, self.saved_at = self.step, time.monotonic()

    def _restore(self, optimizer: torch.optim.Optimizer, train: Split) -> None:
        state = self.folder.restore(optimizer)
        if "fingerprint" in self.checkpoint.training:
            is_the_same = self.checkpoint.training["fingerprint"] == train.fingerprint
        else:
            # 0.1.0 stored only the words, and a key of the images and of the numbers of objects and words.
            knows_words = all(word in self.checkpoint.tokenizer.vocabulary for word in train.words)
            is_the_same = knows_words and state["data"] == self.data_key
        if not is_the_same:
            raise InputError(
                f"cannot resume {self.folder.path}: its training images, masks or phrases have changed. "
                "Put them back, or start a new run with --init"
            )
        self.step = self.checkpoint.training["step"]
        max_steps = self.config.run.max_steps
        if (
            self.step >= self.last_step
            and max_steps
            and max_steps not in (state["config"]["max_steps"], self.step)
        ):
            remedy = "cannot go back: give a later step"
            if max_steps > self.step:
                remedy = "has ended its epochs: start a new run with --init"
            raise InputError(
                f"max_steps {max_steps:,} does nothing, as {self.folder.path} is at step {self.step:,} "
                f"and {remedy}"
            )
        if state["scaler"] and self.accelerator.scaler:
            self.accelerator.scaler.load_state_dict(state["scaler"])


@contextlib.contextmanager
def _catching_stop_signals() -> Iterator[list[int]]:
    """Collects Ctrl-C and SIGTERM, so that the loop can stop between two steps."""
    caught: list[int] = []

    def catch(number: int, _: Any) -> None:
        caught.append(number)

    # Only the main thread may handle signals.
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, catch) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
