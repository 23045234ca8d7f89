"""A user's own model trains, resumes, scores and predicts, and only the user ever names its code."""

import json
import re
import runpy
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import refseg_fast
from examples.own_model import PixelMatch
from refseg_fast import evaluate, predict, training
from refseg_fast.data import shapes
from refseg_fast.errors import InputError
from refseg_fast.models import VLT, SegmentationModel
from tests.launch import finish, forget_precision, parse_config, start, train

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_model.py"


@pytest.fixture(autouse=True)
def user_folder(tmp_path, monkeypatch):
    shutil.copy(EXAMPLE, tmp_path / "my_models.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(shapes, "SCENES", shapes.SCENES | {"val": 4, "test": 40})
    forget_precision()
    yield
    sys.modules.pop("my_models", None)


def test_the_example_learns_to_read(capsys):
    """Without the words, the best that a model can do here is 0.3."""
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert float(re.search(r"Mean IoU: (.*)", capsys.readouterr().out)[1]) > 0.4
    assert len(EXAMPLE.read_text().splitlines()) < 60


def test_every_command_takes_the_class(capsys):
    own = ["--model", "my_models.PixelMatch"]
    flags = [*own, "--head.channels", 8, "--recipe.batch_size", 8]
    train(*flags, "--max_steps", 2)
    train("--resume", *own, "--max_steps", 4)
    out, _ = finish(start(*shlex.split(capsys.readouterr().out.splitlines()[-1])[1:]))
    assert Path(out.strip()).is_file()
    train("--config", "runs/PixelMatch-tiny/config.yaml", "--out", "unbroken")
    resumed, unbroken = (
        refseg_fast.load(Path(run, "last.safetensors"), "cpu", model=PixelMatch).model
        for run in ("runs/PixelMatch-tiny", "unbroken")
    )
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    assert resumed.lateral.out_channels == 8
    assert train("--init", "unbroken", *own, "--max_steps", 1) == 0
    capsys.readouterr()
    evaluate.main(["unbroken", *own, "--json", "--device", "cpu"])
    scores = json.loads(capsys.readouterr().out)
    assert (scores["model"], scores["samples"]) == ("my_models.PixelMatch", 32)
    with pytest.raises(InputError, match="no attention maps"):
        predict.main(["unbroken", "unbroken/example.png", "circle", *own, "--explain"])


def test_nothing_that_a_checkpoint_names_is_imported(trained):
    train("--model", "my_models.PixelMatch", "--max_steps", 1, "--out", "run")
    del sys.modules["my_models"]
    for attempt in (
        lambda: refseg_fast.load("run"),
        lambda: evaluate.main(["run"]),
        lambda: predict.main(["run", "run/example.png", "circle"]),
        lambda: train("--resume", "--out", "run"),
        lambda: train("--init", "run"),
    ):
        with pytest.raises(InputError, match=r"my_models\.PixelMatch, which is not built in.* --model"):
            attempt()
    with pytest.raises(InputError, match="not lscm: pass that class"):
        refseg_fast.load("run", model="lscm")
    assert "my_models" not in sys.modules
    with pytest.raises(InputError, match=r"holds the model vlt, not .*PixelMatch: leave out --model"):
        refseg_fast.load(trained["vlt"], model=PixelMatch)


class Bare(SegmentationModel):
    pass


class Wider(VLT):
    pass


@dataclass
class Sizes:
    widths: tuple[int, ...] = (1, 2)


class Sized(SegmentationModel):
    head_config = Sizes


@pytest.mark.parametrize(
    ("name", "flags"), [("Bare", []), ("Wider", ["--vlt.channels", 128]), ("Sized", ["--head.widths", "[3]"])]
)
def test_settings_survive_their_file(name, flags):
    config = parse_config(["--model", f"{__name__}.{name}", *flags])
    Path("config.yaml").write_text(config.yaml())
    assert parse_config(["--config", "config.yaml"]) == config


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"head": {"chanels": 3}}, r"no setting head\.chanels: choose from channels"),
        ({"head": {"channels": "wide"}}, "head.channels must be int, not 'wide'"),
        ({"vlt": {"heads": 2}}, "pass --model vlt"),
        ({"batch_size": 8}, "no setting batch_size"),
        ({"recipe": 8}, "recipe is a section"),
        ({"precision": "half"}, "precision must be auto or float32"),
        ({"preset": "paper"}, "PixelMatch has no preset 'paper': choose from tiny, small"),
        ({"text": {"encoder": "bert"}}, "choose from gru, lstm"),
    ],
)
def test_mistakes_in_a_python_call(settings, message):
    with pytest.raises(InputError, match=message):
        training.train(model=PixelMatch, device="cpu", **settings)


def test_a_second_precision_in_one_process_is_explained(tmp_path):
    result = training.train(
        model=PixelMatch, device="cpu", precision="float32", max_steps=1, out=tmp_path / "a"
    )
    assert (result.folder, result.step, result.scores["step"]) == (tmp_path / "a", 1, 1)
    with pytest.raises(InputError, match="start a new process"):
        training.train(model=PixelMatch, device="cpu", precision="bfloat16")
