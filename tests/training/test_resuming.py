"""Who may continue a run, which run, and on what data."""

import json
import os
import shutil

import numpy as np
import pytest
import safetensors.torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from refseg_fast import scoring
from refseg_fast.checkpoints import read_description
from refseg_fast.errors import InputError
from refseg_fast.training import run as training_run
from refseg_fast.training import step
from refseg_fast.training.run_folder import RunFolder
from tests.datasets import write_json_lines, write_lines
from tests.launch import parse_config, train

QUICK = ["--preset", "tiny", "--recipe.batch_size", 4, "--recipe.min_steps", 4, "--recipe.validations", 1]


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    monkeypatch.setattr(training_run, "draw_samples", lambda *_: None)


@pytest.fixture(scope="module")
def first_steps(tmp_path_factory):
    """Two steps on three images' six lines, with two more lines to validate on."""
    folder = tmp_path_factory.mktemp("stopped") / "live"
    folder.mkdir()
    data = write_json_lines(folder, 4)
    write_lines(
        data, [line | {"split": "train" if n < 6 else "val"} for n, line in enumerate(read_lines(data))]
    )
    train(*QUICK, "--data", data, "--out", folder / "run", "--max_steps", 2)
    shutil.copytree(folder, folder.with_name("kept"))
    return folder


def restored(folder):
    shutil.rmtree(folder)
    return shutil.copytree(folder.with_name("kept"), folder, copy_function=shutil.copy)


@pytest.fixture
def stopped(first_steps):
    return restored(first_steps)


def invert_pixel(path, place):
    pixels = np.array(Image.open(path))
    pixels[np.unravel_index(place, pixels.shape[:2])] ^= 255
    Image.fromarray(pixels).save(path)


CHANGES = ["image", "mask", "word", "order of words", "masks exchanged", "line removed", "line moved"]


@settings(max_examples=25, derandomize=True, database=None, deadline=None)
@given(st.sampled_from(CHANGES), st.integers(0, 5), st.integers(0, 120 * 120 - 1))
@example("mask", 5, 0)
@example("word", 0, 0)
def test_any_change_of_the_training_data_is_noticed(first_steps, change, number, place):
    folder = restored(first_steps)
    lines, before = read_lines(folder / "data.jsonl"), contents(folder / "run")
    line, neighbour = lines[number], lines[number ^ 1]
    words = line["text"][0].split()
    if change in ("image", "mask"):
        invert_pixel(folder / line[change], place)
    elif change == "word":
        words[place % len(words)] += "s"
    elif change == "order of words":
        words = words[::-1] if len(words) > 1 else words * 2
    elif change == "masks exchanged":
        line["mask"], neighbour["mask"] = neighbour["mask"], line["mask"]
    elif change == "line removed":
        lines.remove(line)
    else:
        line["split"] = "val"
    line["text"][0] = " ".join(words)
    write_lines(folder / "data.jsonl", lines)
    with pytest.raises(InputError, match="training images, masks or phrases have changed"):
        train("--resume", "--out", folder / "run", "--max_steps", 3)
    assert contents(folder / "run") == before


def test_a_mask_saved_again_is_no_change(stopped):
    Image.open(mask := stopped / read_lines(stopped / "data.jsonl")[0]["mask"]).convert("1").save(mask)
    assert train("--resume", "--out", stopped / "run", "--max_steps", 3) == 0


def test_the_best_is_scored_again_on_changed_validation_data(stopped):
    before = json.loads((stopped / "run" / "metrics.json").read_text())
    write_lines(stopped / "data.jsonl", read_lines(stopped / "data.jsonl")[:-1])
    train("--resume", "--out", stopped / "run")
    after = json.loads((stopped / "run" / "metrics.json").read_text())
    (truth,) = scoring.evaluate(stopped / "run", device="cpu")
    assert before["samples"] > after["samples"] == truth["samples"]
    assert (after["mean_iou"], after["step"]) == (pytest.approx(truth["mean_iou"], abs=1e-4), 2)


@pytest.mark.parametrize("first", [["--resume", "--max_steps", 3], []])
def test_a_live_run_has_one_owner(stopped, monkeypatch, first):
    out, take_step, refusals = stopped / ("run" if first else "new"), step.TrainingStep.__call__, []

    def with_a_rival(*arguments):
        before = contents(out / "..").keys(), (out / "state.safetensors").read_bytes()
        with pytest.raises(InputError, match="in use by a run that is still going") as refusal:
            training_run.train(resume=True, out=out, device="cpu")
        assert (contents(out / "..").keys(), (out / "state.safetensors").read_bytes()) == before
        refusals.append(refusal)
        return take_step(*arguments)

    monkeypatch.setattr(step.TrainingStep, "__call__", with_a_rival)
    train(*(first or [*QUICK, "--data", stopped / "data.jsonl", "--max_steps", 1]), "--out", out)
    assert len(refusals) == 1


def test_a_run_that_died_before_its_first_save_starts_again(stopped, monkeypatch):
    arguments = [*QUICK, "--data", stopped / "data.jsonl", "--max_steps", 1, "--out"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(RunFolder, "save_state", lambda *_: 1 / 0)
        train(*arguments, stopped / "new")
    with pytest.raises(InputError, match="start again without --resume"):
        train("--resume", "--out", stopped / "new")
    assert train(*arguments, stopped / "new") == 0
    (stopped / "mine").mkdir()
    (stopped / "mine" / "config.yaml").write_text("seed: 1")
    with pytest.raises(InputError, match="exists and is not empty"):
        train(*arguments, stopped / "mine")


def test_a_bare_resume_takes_the_latest_run_whatever_its_name(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for time, (name, model) in enumerate([("vlt-tiny", "vlt"), ("exp1", "vlt"), ("sweep/vlt-2", "lscm")]):
        os.utime(shutil.copytree(trained[model], f"runs/{name}") + "/state.safetensors", (time, time))
    assert parse_config(["--resume"]).run.out == "runs/sweep/vlt-2"
    assert parse_config(["--resume", "--model", "vlt"]).run.out == "runs/exp1"
    with pytest.raises(InputError, match="no run to resume"):
        parse_config(["--resume", "--preset", "small"])


def test_a_last_step_that_has_passed_is_refused(stopped):
    with pytest.raises(InputError, match=r"max_steps 1 does nothing, .* at step 2 and cannot go back"):
        train("--resume", "--out", stopped / "run", "--max_steps", 1)


def test_float16_on_a_cpu_is_refused_unless_the_run_stored_it(stopped, capsys):
    arguments = ["--resume", "--out", stopped / "run", "--max_steps", 3]
    for flags in (["--out", stopped / "new"], arguments):
        with pytest.raises(InputError, match="float16 needs a GPU"):
            train(*flags, "--precision", "float16")
    state = stopped / "run" / "state.safetensors"
    description, tensors = read_description(state), safetensors.torch.load(state.read_bytes())
    description["state"]["config"]["precision"] = "float16"
    safetensors.torch.save_file(tensors, state, {"refseg_fast": json.dumps(description)})
    assert train(*arguments) == 0
    assert "Precision float32" in capsys.readouterr().err


def test_a_fine_tune_must_beat_its_start(trained, stopped, capsys):
    data = stopped / "data.jsonl"
    write_lines(data, [line | {"text": f"shiny {line['text'][0]}"} for line in read_lines(data)])
    (start,) = scoring.evaluate(trained["lscm"], data=data, device="cpu")
    train(
        *QUICK,
        "--init",
        trained["lscm"],
        "--data",
        data,
        "--out",
        stopped / "new",
        "--recipe.learning_rate",
        9,
    )
    (kept,), (last,) = (
        scoring.evaluate(stopped / "new" / f"{name}.safetensors", device="cpu") for name in ("model", "last")
    )
    assert last["mean_iou"] < kept["mean_iou"] == pytest.approx(start["mean_iou"], abs=1e-4)
    assert "did not beat its start" in capsys.readouterr().err


def test_a_model_is_enough_alone_and_holds_no_path(stopped):
    vectors, data = stopped / "vectors.txt", stopped / "data.jsonl"
    vectors.write_text("crimson 1 2 4\nred 1 2 3\ncircle 0 1 2\nsquare 2 1 0\n")
    arguments = [*QUICK, "--data", data, "--max_steps", 1]
    with pytest.raises(InputError, match=r"text\.dimensions is 50, but .* has 3"):
        train(*arguments, "--text.vectors", vectors, "--text.dimensions", 50, "--out", stopped / "first")
    train(*arguments, "--text.vectors", vectors, "--out", stopped / "first")
    for name in ("model", "last"):
        assert str(stopped).encode() not in (stopped / "first" / f"{name}.safetensors").read_bytes()
    vectors.unlink()
    assert train(*arguments, "--text.vectors", vectors, "--out", stopped / "first", "--resume") == 0
    write_lines(data, [line | {"text": "red lozenge"} for line in read_lines(data)])
    train(*arguments, "--init", stopped / "first" / "model.safetensors", "--out", stopped / "second")
    assert "lozenge" in read_description(stopped / "second")["vocabulary"]
