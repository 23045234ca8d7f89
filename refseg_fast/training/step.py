"""One optimisation step: forward, loss, backward, clipping and the update."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from refseg_fast.data.batches import TrainingBatch
from refseg_fast.training.config import TrainConfig
from refseg_fast.training.objective import summed_loss


class TrainingStep:
    """Takes `passes` batches a step, and accumulates their gradients."""

    def __init__(
        self,
        config: TrainConfig,
        accelerator: Accelerator,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        passes: int,
    ) -> None:
        self.recipe, self.seed, self.passes = config.recipe, config.run.seed, passes
        self.accelerator, self.device = accelerator, accelerator.device
        self.model, self.optimizer = accelerator.prepare(model, optimizer)
        if config.run.compile:
            # A CUDA graph's next replay would overwrite the gradients that accumulation keeps.
            graphs = self.device.type == "cuda" and passes == 1
            self.model = torch.compile(self.model, dynamic=True, mode="reduce-overhead" if graphs else None)

    def __call__(self, step: int, learning_rate: float, batches: Iterator[TrainingBatch]) -> Tensor:
        """Returns this process's loss, on the device."""
        recipe, accelerator = self.recipe, self.accelerator
        # Seeded by the step, dropout needs no stored state to resume.
        seeds = np.random.SeedSequence([self.seed, step, accelerator.process_index])
        generator = torch.cuda if self.device.type == "cuda" else torch.default_generator
        generator.manual_seed(int(seeds.generate_state(1)[0]))
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.zero_grad()
        total = torch.zeros((), device=self.device)
        for number in range(1, self.passes + 1):
            batch = next(batches)
            images, masks, *expressions = (
                tensor.to(self.device, non_blocking=True)
                for tensor in (batch.images, batch.masks, *batch.expressions)
            )
            with accelerator.no_sync(self.model) if number < self.passes else contextlib.nullcontext():
                logits = self.model(images, *expressions, recipe.loss_stride)
                loss = summed_loss(logits, masks, recipe) * batch.weight
                accelerator.backward(loss)
            total += loss.detach()
        if recipe.clip_norm:
            accelerator.clip_grad_norm_(self.model.parameters(), recipe.clip_norm)
        self.optimizer.step()
        return total
