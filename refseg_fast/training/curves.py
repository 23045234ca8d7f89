"""A run's TensorBoard curves."""

from pathlib import Path
from typing import Any, Self

STEPS_PER_POINT = 20


class Curves:
    """With no folder, as in every process but the first, it writes nothing."""

    def __init__(self, folder: Path | None, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Hides what a killed run logged after the state that this one resumes from.
        self._writer = SummaryWriter(folder / "logs", purge_step=first_step + 1) if folder else None
        self._recent: list[tuple[float, float]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._writer:
            self._writer.close()

    def add_steps(self, step: int, count: int, loss: float, speed: float, learning_rate: float) -> str:
        """Records the last `count` steps, and returns the recent loss and speed as text."""
        self._recent = [*self._recent, *[(loss, 1 / speed)] * count][-STEPS_PER_POINT:]
        loss, seconds = (sum(column) / len(column) for column in zip(*self._recent, strict=True))
        if step % STEPS_PER_POINT < count or step == count:
            self._add(
                "train", step, loss=loss, expressions_per_second=1 / seconds, learning_rate=learning_rate
            )
        return f"loss {loss:.4g}, {1 / seconds:,.{0 if seconds < 0.1 else 2}f} expressions/s"

    def add_scores(self, step: int, scores: dict[str, Any]) -> None:
        self._add("val", step, mean_iou=scores["mean_iou"], overall_iou=scores["overall_iou"])

    def _add(self, section: str, step: int, **values: float) -> None:
        if self._writer:
            for name, value in values.items():
                self._writer.add_scalar(f"{section}/{name}", value, step)
