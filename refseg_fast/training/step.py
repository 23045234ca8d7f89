"""One optimisation step: forward, loss, backward, clipping and the update."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from refseg_fast.data.batches import TrainingBatch
from refseg_fast.encoders import FeaturePyramid
from refseg_fast.graphs import Replayed, wants_graphs
from refseg_fast.training.config import TrainConfig
from refseg_fast.training.feature_cache import FeatureCache
from refseg_fast.training.objective import summed_loss


class TrainingStep:
    """Takes `passes` batches a step, and accumulates their gradients. On one GPU, it is one CUDA graph."""

    def __init__(
        self,
        config: TrainConfig,
        accelerator: Accelerator,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        passes: int,
        features: FeatureCache | None = None,
    ) -> None:
        self.features, self.presence = features, config.model.additions.presence
        self.recipe, self.seed, self.passes = config.recipe, config.run.seed, passes
        self.accelerator, self.device, self.compiled = accelerator, accelerator.device, config.run.compile
        self.model, self.optimizer = accelerator.prepare(model, optimizer)
        if self.compiled:
            self.model = torch.compile(self.model, dynamic=True)
        # A graph reads the learning rate from where it lay during the capture.
        shares = {group.get("share_of_rate", 1.0) for group in self.optimizer.param_groups}
        self.rates = {s: torch.zeros((), device=self.device) for s in shares if self.device.type == "cuda"}
        replays = accelerator.num_processes == 1 and wants_graphs(model, self.device)
        self.replayed = Replayed(self._optimize, self.device, "training") if replays else None

    @property
    def needs_full_width(self) -> bool:
        """Whether every batch must be padded to the word limit, so that there are few shapes."""
        return self.compiled or self.device.type == "cuda"

    def __call__(self, step: int, learning_rate: float, batches: Iterator[TrainingBatch]) -> Tensor:
        """Returns this process's loss, on the device."""
        # Seeded by the step, dropout needs no stored state to resume.
        seeds = np.random.SeedSequence([self.seed, step, self.accelerator.process_index])
        generator = torch.cuda if self.device.type == "cuda" else torch.default_generator
        generator.manual_seed(int(seeds.generate_state(1)[0]))
        for share, rate in self.rates.items():
            rate.fill_(learning_rate * share)
        for group in self.optimizer.param_groups:
            share = group.get("share_of_rate", 1.0)
            group["lr"] = self.rates.get(share, learning_rate * share)
        own = [next(batches) for _ in range(self.passes)]
        tensors = [tensor for batch in own for tensor in self._tensors(batch)]
        optimize = self.replayed or self._optimize
        return optimize(torch.tensor([batch.weight for batch in own]), *tensors)

    def _tensors(self, batch: TrainingBatch) -> tuple[Tensor, ...]:
        # A graph takes tensors alone, and is chosen by their shapes.
        ignored = batch.masks[:0] if batch.ignored is None else batch.ignored
        images = self.features(batch.frames) if self.features else batch.images
        levels = images.tensors() if isinstance(images, FeaturePyramid) else (images,)
        return batch.masks, ignored, *batch.expressions, *levels

    def _optimize(self, weights: Tensor, *tensors: Tensor) -> Tensor:
        recipe, accelerator, each = self.recipe, self.accelerator, len(tensors) // self.passes
        self.optimizer.zero_grad()
        total = torch.zeros((), device=self.device)
        for number, weight in enumerate(weights.to(self.device, non_blocking=True)):
            masks, ignored, tokens, parents, image_index, *levels = (
                t.to(self.device, non_blocking=True) for t in tensors[number * each :][:each]
            )
            images: Tensor | FeaturePyramid = levels[0]
            if self.features and levels[0].is_floating_point():
                images = self.features.model.backbone.pyramid(levels)
            with accelerator.no_sync(self.model) if number + 1 < self.passes else contextlib.nullcontext():
                logits = self.model(images, tokens, parents, image_index, recipe.loss_stride)
                loss = (
                    summed_loss(logits, masks, recipe, ignored if len(ignored) else None, self.presence)
                    * weight
                )
                accelerator.backward(loss)
            total += loss.detach()
        if recipe.clip_norm:
            accelerator.clip_grad_norm_(self.model.parameters(), recipe.clip_norm)
        for group in self.optimizer.param_groups:
            # The fused update is the same either way, and torch warns of the flag outside a capture.
            group["capturable"] = self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        self.optimizer.step()
        return total
