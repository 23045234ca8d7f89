"""A run's files. Each is replaced whole, and the state is one file, so a run can be killed at any moment."""

import itertools
import json
from pathlib import Path
from typing import Any

import safetensors
import torch

from refseg_fast.checkpoints import MODEL_FILE, Checkpoint, read_description, save_checkpoint
from refseg_fast.errors import InputError
from refseg_fast.files import write_atomically
from refseg_fast.training.config import TrainConfig

RUNS = Path("runs")
STATE_FILE = "state.safetensors"


def _folder_prefix(model: str) -> str:
    """A class's own name serves for a model of the user's."""
    return model.rpartition(".")[2]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.state_file = path / STATE_FILE

    @staticmethod
    def check_free(out: str | None) -> None:
        if out and Path(out).exists() and (Path(out).is_file() or any(Path(out).iterdir())):
            raise InputError(
                f"{out} exists and is not empty: continue its run with --resume, or choose another --out"
            )

    @classmethod
    def create(cls, config: TrainConfig) -> "RunFolder":
        """Claims the folder by creating its config.yaml, so that two runs cannot both take it."""
        cls.check_free(config.run.out)
        name = f"{_folder_prefix(config.model.model)}-{config.run.preset}"
        numbered = (RUNS / (f"{name}-{number}" if number > 1 else name) for number in itertools.count(1))
        for path in [Path(config.run.out)] if config.run.out else numbered:
            try:
                path.mkdir(parents=True, exist_ok=bool(config.run.out))
                (path / "config.yaml").touch(exist_ok=False)
            except FileExistsError:
                continue
            return cls(path)
        raise InputError(f"another run has just taken {config.run.out}: choose another --out")

    @classmethod
    def to_resume(cls, out: str | None, model: str | None, preset: str | None) -> "RunFolder":
        states = list(
            Path(out).glob(STATE_FILE)
            if out
            else RUNS.glob(f"{_folder_prefix(model or '*')}-{preset or ''}*/{STATE_FILE}")
        )
        if not states and out and Path(out, "config.yaml").exists():
            raise InputError(
                f"{out} has no {STATE_FILE}, so it cannot be resumed: start again with another --out"
            )
        if not states:
            raise InputError(
                f"there is no run to resume in {out or RUNS}: name its folder with --out, or drop --resume"
            )
        return cls(max(states, key=lambda state: state.stat().st_mtime_ns).parent)

    def write_config(self, config: TrainConfig) -> None:
        """Without the folder's name, so that the file can start another run."""
        write_atomically(self.path / "config.yaml", config.yaml(out=None, resume=False))
        # A killed run may have left one.
        for partial in self.path.glob(".*.partial"):
            partial.unlink()

    def save_best(self, checkpoint: Checkpoint, scores: dict[str, Any]) -> None:
        save_checkpoint(self.path / MODEL_FILE, checkpoint, {"scores": scores})
        self.write_metrics()

    def best_scores(self) -> dict[str, Any] | None:
        """From the best weights' own file, which a kill cannot put out of step with them."""
        file = self.path / MODEL_FILE
        return read_description(file)["state"]["scores"] if file.exists() else None

    def write_metrics(self) -> None:
        if scores := self.best_scores():
            write_atomically(self.path / "metrics.json", json.dumps(scores, indent=2) + "\n")

    def save_state(
        self, checkpoint: Checkpoint, optimizer: torch.optim.Optimizer, state: dict[str, Any]
    ) -> None:
        moments = {
            f"optimizer.{index}.{name}": tensor
            for index, entry in optimizer.state_dict()["state"].items()
            for name, tensor in entry.items()
        }
        save_checkpoint(self.state_file, checkpoint, state, moments)
        save_checkpoint(self.path / "last.safetensors", checkpoint)

    def restore(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """Fills the optimizer, and returns the rest of the state."""
        moments: dict[int, dict[str, torch.Tensor]] = {}
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        with safetensors.safe_open(self.state_file, "pt") as file:
            for key in file.keys():  # noqa: SIM118 - not a mapping
                if key.startswith("optimizer."):
                    _, index, name = key.split(".")
                    tensor = file.get_tensor(key)
                    # A fused optimizer walks memory, so moments need their parameter's layout.
                    laid_out = torch.empty_like(parameters[int(index)] if name != "step" else tensor)
                    moments.setdefault(int(index), {})[name] = laid_out.copy_(tensor)
        optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
        return read_description(self.state_file)["state"]
