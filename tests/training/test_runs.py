import errno
import gc
import itertools
import json
import os
import re
import shlex
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch._dynamo.testing import CompileCounter

from refseg_fast.checkpoints import load_checkpoint, read_description
from refseg_fast.data import shapes
from refseg_fast.errors import InputError
from refseg_fast.training import step
from tests.datasets import write_lines
from tests.launch import finish, start, torchrun, train


@pytest.fixture(autouse=True)
def few_scenes(monkeypatch):
    monkeypatch.setitem(shapes.SCENES, "val", 4)


@pytest.fixture
def quick(own_data):
    """Several short epochs, with everything random switched on."""
    recipe = [
        "--recipe.batch_size",
        4,
        "--recipe.min_steps",
        12,
        "--recipe.validations",
        3,
        "--recipe.augment",
        "true",
    ]
    return ["--data", own_data, "--preset", "tiny", "--backbone.dropout", 0.1, *recipe]


def assert_same_run(first, second):
    for name in ("model.safetensors", "state.safetensors"):
        torch.testing.assert_close(
            *(safetensors.torch.load_file(run / name) for run in (first, second)), rtol=0, atol=0
        )
    assert (first / "metrics.json").read_text() == (second / "metrics.json").read_text()


def step_of(run):
    return read_description(run / "state.safetensors")["training"]["step"]


def test_default_run_its_folder_and_its_printed_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        train("--max_steps", 2)
    assert {path.name for path in (tmp_path / "runs").iterdir()} == {"vlt-tiny", "vlt-tiny-2"}
    names = {
        "model.safetensors",
        "last.safetensors",
        "state.safetensors",
        "metrics.json",
        "config.yaml",
        "logs",
        ".run.lock",
    }
    assert {path.name for path in Path("runs/vlt-tiny").iterdir()} == names | {
        "samples.png",
        "data.png",
        "example.png",
    }
    printed = capsys.readouterr()
    assert "Backend   cpu (query_attention)" in printed.err
    assert re.search(r"Training 2/2, 0:00:00 left  loss [\d.]+, [\d,.]+ expressions/s", printed.err)
    out, _ = finish(start(*shlex.split(printed.out.splitlines()[-1])[1:]))
    assert Path(out.strip()).is_file()
    with pytest.raises(InputError, match="exists and is not empty"):
        train("--out", "runs/vlt-tiny")
    train("--config", "runs/vlt-tiny/config.yaml")
    assert_same_run(Path("runs/vlt-tiny"), Path("runs/vlt-tiny-3"))


@pytest.mark.parametrize("model", ["vlt", "lscm"])
def test_the_model_learns_to_read(tmp_path, monkeypatch, model):
    """Without the words, the best that a model can do here is 0.3."""
    monkeypatch.setitem(shapes.SCENES, "val", 40)
    train(
        "--model",
        model,
        "--out",
        tmp_path,
        "--recipe.min_steps",
        250,
        "--recipe.batch_size",
        64,
        "--recipe.validations",
        1,
    )
    assert json.loads((tmp_path / "metrics.json").read_text())["mean_iou"] > 0.42


@pytest.mark.parametrize(
    "options",
    [["--vlt.dropout", 0.1], ["--model", "lscm", "--lscm.context", "false"]],
)
def test_a_stopped_run_ends_where_an_unbroken_one_does(tmp_path, quick, monkeypatch, options):
    train(*quick, *options, "--out", tmp_path / "whole")
    take_step = step.TrainingStep.__call__

    def interrupted(self, number, *arguments):
        if number == 4:
            os.kill(os.getpid(), signal.SIGINT)
        return take_step(self, number, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(step.TrainingStep, "__call__", interrupted)
        assert train(*quick, *options, "--out", tmp_path / "broken", "--workers", 2) == 130
    assert step_of(tmp_path / "broken") == 5
    with pytest.raises(InputError, match=r"recipe\.batch_size is 4 there, not 5"):
        train("--resume", "--out", tmp_path / "broken", "--recipe.batch_size", 5)
    for _ in range(2):
        assert train("--resume", "--out", tmp_path / "broken", "--workers", 0) == 0
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_sigterm_to_the_group_then_kill(tmp_path, quick):
    arguments = [
        "-m",
        "refseg_fast.train",
        *quick,
        "--device",
        "cpu",
        "--recipe.min_steps",
        60,
        "--save_minutes",
        0,
    ]
    whole, run = start(*arguments, "--out", tmp_path / "whole"), tmp_path / "broken"
    for number, code, more in [
        (signal.SIGTERM, 143, ["--workers", 1]),
        (signal.SIGKILL, -9, ["--resume", "--workers", 0]),
    ]:
        reached = step_of(run) if run.exists() else 0
        process = start(*arguments, "--out", run, *more, start_new_session=True)
        while process.poll() is None and not (
            (run / "state.safetensors").exists() and step_of(run) > reached + 2
        ):
            time.sleep(0.01)
        os.killpg(process.pid, number)
        assert "Traceback" not in finish(process, code)[1]
    finish(start(*arguments, "--out", run, "--resume", "--save_minutes", 9))
    finish(whole)
    assert_same_run(tmp_path / "whole", run)


def test_a_checkpoint_is_read_whole_while_a_run_replaces_it(trained, tmp_path):
    versions = [(trained[model] / "model.safetensors").read_bytes() for model in ("vlt", "lscm")]
    file, stop = tmp_path / "model.safetensors", threading.Event()
    file.write_bytes(versions[0])

    def replace_again_and_again():
        for content in itertools.takewhile(lambda _: not stop.is_set(), itertools.cycle(versions)):
            (tmp_path / "next").write_bytes(content)
            (tmp_path / "next").replace(file)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(replace_again_and_again)
        try:
            models = {read_description(file)["config"]["model"] for _ in range(2000)}
        finally:
            stop.set()
    assert models <= {"vlt", "lscm"}


def test_a_full_disk_leaves_the_last_good_state(tmp_path, quick, monkeypatch):
    train(*quick, "--out", tmp_path, "--max_steps", 4)
    before = {path: path.read_bytes() for path in tmp_path.glob("*.safetensors")}
    write_bytes = Path.write_bytes

    def until_full(path, content):
        write_bytes(path, content[:1_000_000])
        if len(content) > 1_000_000:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "write_bytes", until_full)
        train("--resume", "--out", tmp_path, "--max_steps", 8)
    assert {path: path.read_bytes() for path in tmp_path.glob("*.safetensors*")} == before
    train("--resume", "--out", tmp_path, "--max_steps", 8)
    assert step_of(tmp_path) == 8


def test_a_non_finite_loss_leaves_the_good_weights(tmp_path, quick, monkeypatch):
    train(*quick, "--out", tmp_path, "--max_steps", 4)
    best = (tmp_path / "model.safetensors").read_bytes()
    monkeypatch.setattr(step, "summed_loss", lambda logits, *_: logits.sum() * torch.nan)
    with pytest.raises(InputError, match=r"not finite at step 5; .* step 4"):
        train("--resume", "--out", tmp_path, "--max_steps", 8)
    assert (step_of(tmp_path), (tmp_path / "model.safetensors").read_bytes()) == (4, best)


def test_fine_tuning_keeps_known_words_and_adds_new_ones(trained, own_data, tmp_path, capsys):
    line = json.loads(own_data.read_text().splitlines()[0]) | {"text": "red lozenge"}
    data = write_lines(
        own_data.with_name("new.jsonl"), [line | {"split": split} for split in ("train", "val")]
    )
    train(
        "--init",
        trained["lscm"],
        "--data",
        data,
        "--out",
        tmp_path / "a",
        "--max_steps",
        1,
        "--recipe.learning_rate",
        0,
    )
    old, new = load_checkpoint(trained["lscm"]), load_checkpoint(tmp_path / "a")
    assert (new.tokenizer.vocabulary.words, new.tokenizer.parser) == (
        [*old.tokenizer.vocabulary.words, "lozenge"],
        "rules",
    )
    assert torch.equal(new.model.text.embedding.weight[:-1], old.model.text.embedding.weight)
    assert torch.equal(new.model.head.weight, old.model.head.weight)
    assert "1 of the 1 images of val are also trained on" in capsys.readouterr().err
    with pytest.raises(InputError, match="do not fit"):
        train("--init", trained["lscm"], "--lscm.channels", 8, "--out", tmp_path / "b")


def test_word_vectors_reach_the_model(tmp_path, capsys):
    (tmp_path / "vectors.txt").write_text("crimson 1 2 4\nred 1 2 3\n")
    train(
        "--out",
        tmp_path / "run",
        "--max_steps",
        1,
        "--text.vectors",
        tmp_path / "vectors.txt",
        "--text.frozen",
        "true",
    )
    checkpoint = load_checkpoint(tmp_path / "run")
    rows = [checkpoint.tokenizer.vocabulary.index[word] for word in ("red", "crimson")]
    assert checkpoint.model.text.embedding.weight[rows].tolist() == [[1, 2, 3], [1, 2, 4]]
    assert "has 1 of the 22 words" in capsys.readouterr().err


def test_processes_and_accumulation_give_one_process_s_gradients(tmp_path, own_data, tree_parser):
    # A frozen backbone leaves LSCM without batch statistics. Five expressions divide unevenly, and an epoch's
    # last batch leaves some passes empty. Adam's first moment is a weighted sum of the steps' gradients.
    arguments = [
        "--data",
        own_data,
        "--preset",
        "tiny",
        "--model",
        "lscm",
        "--backbone.frozen",
        "true",
        "--device",
        "cpu",
    ]
    arguments += [
        "--precision",
        "float32",
        "--recipe.batch_size",
        5,
        "--recipe.learning_rate",
        0,
        "--recipe.clip_norm",
        "null",
    ]
    train(*arguments, "--out", tmp_path / "one", "--max_steps", 6)
    out, _ = finish(
        torchrun(
            2,
            "-m",
            "refseg_fast.train",
            *arguments,
            "--out",
            tmp_path / "two",
            "--accumulate",
            3,
            "--max_steps",
            2,
        )
    )
    assert out.count("Best") == 1
    finish(torchrun(2, "-m", "refseg_fast.train", "--resume", "--out", tmp_path / "two", "--max_steps", 6))
    one, two = (safetensors.torch.load_file(tmp_path / run / "state.safetensors") for run in ("one", "two"))
    moments = [key for key in one if key.endswith("exp_avg")]
    assert max(one[key].abs().max() for key in moments) > 1e-3
    torch.testing.assert_close(
        [two[key] for key in moments], [one[key] for key in moments], rtol=1e-3, atol=1e-6
    )


def test_processes_wait_long_and_bear_weights_that_get_no_gradient(tmp_path, quick):
    (tmp_path / "spare.py").write_text(
        "import datetime, torch, refseg_fast.train\n"
        "from refseg_fast.encoders import backbone, tiny\n"
        "def with_spare_layer(config):\n"
        "    group = torch.distributed.group.WORLD._get_backend(torch.device('cpu'))\n"
        "    assert group.options._timeout > datetime.timedelta(hours=12)\n"
        "    network = tiny.tiny_network(config)\n"
        "    network.module.spare = torch.nn.Linear(2, 2)\n"
        "    return network\n"
        "backbone.IMAGE_NETWORKS['spare'] = with_spare_layer\n"
        "refseg_fast.train.main()\n"
    )
    flags = ["--backbone.name", "spare", "--device", "cpu", "--max_steps", 2, "--accumulate", 2]
    finish(torchrun(2, tmp_path / "spare.py", *quick, *flags, "--out", tmp_path / "run"))
    assert step_of(tmp_path / "run") == 2


def test_workers_do_not_run_the_user_s_script_again(tmp_path, quick):
    (tmp_path / "script.py").write_text("import refseg_fast.train\nrefseg_fast.train.main()\n")
    flags = ["--device", "cpu", "--max_steps", 2, "--workers", 1, "--out", tmp_path / "run"]
    finish(start(tmp_path / "script.py", *quick, *flags))
    assert step_of(tmp_path / "run") == 2


def test_spawned_workers(tmp_path, quick):
    code = (
        "import multiprocessing, refseg_fast.train as t; multiprocessing.set_start_method('spawn'); t.main()"
    )
    finish(start("-c", code, *quick, "--device", "cpu", "--out", tmp_path, "--max_steps", 2, "--workers", 1))
    assert step_of(tmp_path) == 2


@pytest.mark.parametrize("model", ["vlt", "lscm"])
def test_compiled_training_does_not_recompile_per_batch(tmp_path, monkeypatch, model):
    # These batches differ in their numbers of images and of words.
    torch._dynamo.reset()
    counter, counts = CompileCounter(), []
    compile_, take_step = torch.compile, step.TrainingStep.__call__
    monkeypatch.setattr(
        torch, "compile", lambda model, dynamic: compile_(model, dynamic=dynamic, backend=counter)
    )
    monkeypatch.setattr(
        step.TrainingStep, "__call__", lambda *a: (take_step(*a), counts.append(counter.frame_count))[0]
    )
    train(
        "--model",
        model,
        "--out",
        tmp_path,
        "--compile",
        "--max_steps",
        12,
        "--recipe.batch_size",
        21,
        "--recipe.expressions_per_image",
        5,
    )
    assert counts[0] > 0
    assert counts[-1] == counts[1]


def test_a_finished_run_is_freed_at_once(tmp_path, quick, monkeypatch):
    """Left to the collector, DDP's threads could outlive the interpreter and abort the process."""
    steps, construct = [], step.TrainingStep.__init__
    monkeypatch.setattr(
        step.TrainingStep,
        "__init__",
        lambda self, *given: steps.append(weakref.ref(self)) or construct(self, *given),
    )
    gc.disable()
    try:
        train(*quick, "--out", tmp_path, "--max_steps", 1)
        assert [reference() for reference in steps] == [None]
    finally:
        gc.enable()
