"""A run's files. Each is replaced whole, and the state is one file, so a run can be killed at any moment."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import safetensors
import torch

from refseg_fast.checkpoints import (
    FOLDERS_FILE,
    LAST_FILE,
    MODEL_FILE,
    Checkpoint,
    read_description,
    read_state,
    save_checkpoint,
)
from refseg_fast.encoders.origins import source_folders
from refseg_fast.errors import InputError
from refseg_fast.files import write_atomically
from refseg_fast.training.config import TrainConfig

RUNS = Path("runs")
STATE_FILE, CONFIG_FILE, LOCK_FILE = "state.safetensors", "config.yaml", ".run.lock"
BEFORE_THE_FIRST_SAVE = {LOCK_FILE, CONFIG_FILE, FOLDERS_FILE, "data.png", "logs"}


def _short_name(model: str) -> str:
    """A class's own name serves for a model of the user's."""
    return model.rpartition(".")[2]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.state_file = path / STATE_FILE

    @contextlib.contextmanager
    def owned(self) -> Iterator["RunFolder"]:
        """Only the owner writes. The system takes the lock back from a process that dies."""
        try:
            held = filelock.FileLock(self.path / LOCK_FILE).acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"{self.path} is in use by a run that is still going: stop it, or choose another --out"
            ) from None
        with held:
            yield self

    def check_free(self) -> None:
        """A run that ended before its first save has left nothing to keep."""
        if self.path.is_file():
            raise InputError(f"{self.path} is a file: --out names a folder")
        names = {path.name for path in self.path.glob("*") if path.suffix != ".partial"}
        if names and not (LOCK_FILE in names and names <= BEFORE_THE_FIRST_SAVE):
            resume = "continue its run with --resume, or " if STATE_FILE in names else ""
            raise InputError(f"{self.path} exists and is not empty: {resume}choose another --out")

    @classmethod
    def create(cls, config: TrainConfig) -> "RunFolder":
        """The one that --out names, or else the first under runs/ that nobody has made."""
        if config.run.out:
            Path(config.run.out).mkdir(parents=True, exist_ok=True)
            return cls(Path(config.run.out))
        name = f"{_short_name(config.model.model)}-{config.run.preset}"
        RUNS.mkdir(exist_ok=True)
        for number in itertools.count(1):
            path = RUNS / (f"{name}-{number}" if number > 1 else name)
            with contextlib.suppress(FileExistsError):
                path.mkdir()
                break
        return cls(path)

    @classmethod
    def to_resume(cls, out: str | None, model: str | None, preset: str | None) -> "RunFolder":
        """Without `out`, the run under runs/ that saved last, among those of this model and preset."""
        if out:
            states = list(Path(out).glob(STATE_FILE))
        else:
            # The first pattern also finds a linked folder.
            found = {*RUNS.glob(f"*/{STATE_FILE}"), *RUNS.rglob(STATE_FILE)}
            states = sorted(found, key=lambda state: (state.stat().st_mtime_ns, state), reverse=True)
        for state in states:
            stored = read_state(state, "config")
            same_model = model is None or _short_name(model) == _short_name(str(stored.get("model")))
            if out or (same_model and preset in (None, stored.get("preset"))):
                return cls(state.parent)
        if out and Path(out, CONFIG_FILE).exists():
            raise InputError(
                f"{out} has no {STATE_FILE}, so it cannot be resumed: start again without --resume"
            )
        raise InputError(
            f"there is no run to resume in {out or RUNS}: name its folder with --out, or drop --resume"
        )

    def write_config(self, config: TrainConfig) -> None:
        """Without the folder's name, so that the file can start another run."""
        write_atomically(self.path / CONFIG_FILE, config.yaml(out=None, resume=False))
        # A killed run may have left one.
        for partial in self.path.glob(".*.partial"):
            partial.unlink()

    def save_best(self, checkpoint: Checkpoint, scores: dict[str, Any], scored_on: str) -> None:
        """`scored_on` is the validation data's fingerprint."""
        state = {"scores": scores | {"step": checkpoint.training["step"]}, "scored_on": scored_on}
        save_checkpoint(self.path / MODEL_FILE, checkpoint, state)
        self.write_metrics()

    def best_is_stale(self, fingerprint: str) -> bool:
        file = self.path / MODEL_FILE
        return bool(self.best_scores()) and read_description(file)["state"].get("scored_on") != fingerprint

    def best_scores(self) -> dict[str, Any] | None:
        """From the best weights' own file, which a kill cannot put out of step with them."""
        file = self.path / MODEL_FILE
        return read_state(file, "scores") if file.exists() else None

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
        if folders := dict.fromkeys(source_folders(checkpoint.model)):
            write_atomically(self.path / FOLDERS_FILE, b"".join(os.fsencode(f) + b"\n" for f in folders))
        save_checkpoint(self.state_file, checkpoint, state, moments)
        save_checkpoint(self.path / LAST_FILE, checkpoint)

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
