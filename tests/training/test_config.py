import pytest
import torch
import yaml

from refseg_fast import cli, devices
from refseg_fast.errors import InputError
from refseg_fast.models import build_model, model_preset
from refseg_fast.training.objective import build_optimizer, summed_loss
from tests.launch import parse_config


def test_presets_files_and_flags(tmp_path):
    assert (parse_config([]).run.preset, parse_config(["--data", "x"]).run.preset) == ("tiny", "base")
    (tmp_path / "c.yaml").write_bytes(
        "\ufeffmodel: lscm\r\npreset: paper\r\nlscm:\r\n  alpha: 0.3\r\n  levels: 2\r\n".encode()
    )
    config = parse_config(
        [
            "--config",
            str(tmp_path / "c.yaml"),
            "--lscm.levels",
            "1",
            "--compile",
            "--lscm.graph_layers",
            "adaptive",
        ]
    )
    assert (
        config.model.head.alpha,
        config.model.head.levels,
        config.model.head.channels,
        config.run.compile,
    ) == (
        0.3,
        1,
        1000,
        True,
    )
    assert config.model.head.graph_layers == "adaptive"


@pytest.mark.parametrize("name", ["2024", "no", "a: b", "[x]", "run #1"])
def test_paths_stay_text(name):
    config = parse_config(["--out", name, f"--data={name}"])
    assert config.run.out == name and config.data.data.endswith(f"/{name}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--modle", "vlt"], "modle"),
        (["--model", "unet"], "vlt"),
        (["--model", "vlt", "--lscm.levels", "-3"], r"lscm\.\* settings are not those of the model vlt"),
        (["--lscm.alpha", "0.5"], "pass --model lscm"),
        (["--config", "model: lscm\nvlt:\n  heads: 4"], "pass --model vlt"),
        (["--model", "lscm", "--lscm.levels", "-3"], r"lscm\.levels must be at least 1"),
        (["--preset", "huge"], "choose from tiny, small, base, paper"),
        (["--model", "nowhere.Model"], "cannot import the model"),
        (["--model", "torch.nn.Linear"], "make it a subclass"),
        (["--config", "model: [unclosed"], "give a YAML file"),
        (["--config", "- seed: 1"], "holds no settings"),
        (["--config", "vlt: 3"], "vlt is a section"),
        (["--epochs", "0"], "epochs must be at least 1"),
        (["--image_size", "100"], r"multiple of vlt\.stride"),
        (["--recipe.batch_size", "-1"], r"recipe\.batch_size"),
        (["--config", "vlt:\n  chanels: 3"], "chanels"),
        (["--config", "missing.yaml"], r"missing\.yaml"),
        (["--resume", "--out", "nowhere"], "no run to resume"),
        (["--config", "recipe:\n  learning_rate:"], r"recipe\.learning_rate is empty"),
        (["--config", "recipe: {dice: 3}\nrecipe: {epochs: 4}"], "has recipe twice"),
        (["--config", "recipe.dice: 3\nrecipe: {dice: 4}"], r"has recipe\.dice twice"),
        (["--config", "seed: !!timestamp x"], "give a YAML file"),
        (["--vlt.dropout", "9" * 400], "too large"),
        (["--init", ""], "init is empty"),
        (["--resume", "--out", ""], "out is empty"),
        (["--data", ""], "data is empty"),
        (["--save_minutes", "nan"], "save_minutes must be"),
        (["--seed", 2**64], "seed must be at most"),
        (["--vlt.layers", 10**30], "layers must be at most"),
        (["--recipe.loss_stride", 128], "at most image_size"),
        (["--model", "lscm", "--lscm.alpha", "nan"], "must be a finite number"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(InputError, match=message):
        parse_config(arguments)


@pytest.mark.parametrize(
    ("others", "flag", "value"),
    [
        ("--additions.refine 0", "recipe.level_weight", 0.2),
        ("--additions.refine 0", "additions.channels", 8),
        ("", "text.recurrent", True),
        ("", "skip_broken", True),
        ("", "backbone.output_stride", 8),
        ("", "text.common_words", 5),
        ("--recipe.weight_decay 0", "recipe.decay_linear", False),
        ("--vlt.queries words", "vlt.num_queries", 8),
        ("--vlt.attention false", "vlt.layers", 3),
        ("--vlt.attention false", "vlt.heads", 3),
        ("--model lscm --lscm.context false", "lscm.alpha", 0.5),
        ("--model lscm --lscm.graph_layers 0", "lscm.alpha", 0.5),
        ("--model lscm --lscm.levels 1", "lscm.level_fusion", "gated"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused_unless_a_run_stored_it(others, flag, value):
    with pytest.raises(InputError, match=f"{flag} does nothing"):
        parse_config([*others.split(), f"--{flag}", value])
    section, _, name = flag.rpartition(".")
    stored = parse_config(others.split()).settings()
    (stored[section] if section else stored)[name] = value
    assert parse_config(["--config", yaml.safe_dump(stored)]).settings() == stored


def test_what_a_checkpoint_or_a_run_s_file_has_settled_is_refused(trained):
    with pytest.raises(InputError, match=r"backbone\.weights does nothing with --init"):
        parse_config(["--init", trained["vlt"], "--backbone.weights", "other.pt"])
    with pytest.raises(InputError, match="preset does nothing"):
        parse_config(["--config", trained["vlt"] / "config.yaml", "--preset", "small"])


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (["--compile", "False"], []),
        (["--compile", "TRUE", "--resume", "no"], ["--compile"]),
        (["--config", "recipe:"], []),
        (["--config", "lscm:\ntext:\npreset:"], []),
        (["--config", "recipe: {dice: 3}", "--config", "recipe:"], ["--recipe.dice", 3]),
        (["--config", "recipe.epochs: 2\nrecipe: {dice: 3}"], ["--recipe.epochs", 2, "--recipe.dice", 3]),
        (["--config", "out: ~/x\ndata: ~/y"], ["--out", "/home/me/x", "--data", "/home/me/y"]),
        (["--text.vectors=~/v.txt"], ["--text.vectors", "/home/me/v.txt"]),
    ],
)
def test_settings_as_people_write_them(monkeypatch, written, meant):
    monkeypatch.setenv("HOME", "/home/me")
    assert parse_config(written) == parse_config(meant)


def test_the_paper_s_schedule_yields_to_the_user_s():
    config = parse_config(
        ["--preset=paper", "--model=lscm", "--recipe.min_steps=10", "--recipe.learning_rate=1e-6"]
    )
    assert config.schedule_length(steps_per_epoch=5) == 10
    assert config.recipe.learning_rate_at(9, 10) <= 1e-6


def test_paper_recipes():
    vlt, lscm = (parse_config(["--preset", "paper", "--model", model]) for model in ("vlt", "lscm"))
    length = vlt.schedule_length(steps_per_epoch=10)
    assert [vlt.recipe.learning_rate_at(step, length) for step in (399, 400, 450)] == pytest.approx(
        [1e-3, 1e-4, 1e-5]
    )
    assert (
        vlt.model.text.max_words,
        parse_config(["--preset", "paper", "--dataset", "refcocog"]).model.text.max_words,
    ) == (15, 20)
    assert (lscm.schedule_length(steps_per_epoch=120_000), lscm.run.max_steps) == (800_000, 700_000)
    assert lscm.recipe.learning_rate_at(400_000, 800_000) == pytest.approx(2.4e-4 * 0.5**0.9 + 1e-5)


def test_paper_loss_and_decay():
    logits = torch.randn(2, 5, 4, 4, generator=torch.Generator().manual_seed(0))
    per_head = torch.nn.functional.softplus(logits).sum((0, 2, 3))
    found = summed_loss(logits, torch.zeros(2, 4, 4), parse_config(["--model=lscm", "--preset=paper"]).recipe)
    torch.testing.assert_close(found, 0.6 * per_head[0] + 0.1 * per_head[1:].sum())
    model = build_model(model_preset("vlt", "tiny"), 5)
    decaying, others = build_optimizer(model, parse_config(["--preset=paper"]).recipe).param_groups
    assert {p.dim() for p in decaying["params"]} == {4} and 4 not in {p.dim() for p in others["params"]}
    assert (decaying["weight_decay"], others["weight_decay"]) == (1e-3, 0)


def test_a_gpu_that_is_there_but_unusable_stops_training(tmp_path, monkeypatch):
    def too_old(*_, **__):
        raise RuntimeError("The NVIDIA driver on your system is too old. More advice.")

    monkeypatch.setattr(torch, "ones", too_old)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(devices, "PCI_DEVICES", tmp_path)
    monkeypatch.setattr(devices, "DRIVER_FILES", ())
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert devices.pick_device(insist_on_gpu=True).type == "cpu"
    (tmp_path / "card").mkdir()
    (tmp_path / "card" / "vendor").write_text("0x10de\n")
    (tmp_path / "card" / "class").write_text("0x030200\n")
    with pytest.raises(
        InputError, match=r"has an NVIDIA GPU, but .* too old\. To train without it, pass --device cpu"
    ):
        devices.pick_device(insist_on_gpu=True)
    with pytest.raises(InputError, match="cuda:1 cannot be used"):
        devices.pick_device("cuda:1")


def test_out_of_memory_names_the_remedy(monkeypatch):
    monkeypatch.setattr(cli, "keep_memory_warm", lambda: None)
    monkeypatch.setattr(cli.gc, "set_threshold", lambda *_: None)
    with pytest.raises(SystemExit, match="out of memory: use less"):
        cli.run(lambda: torch.empty(2**50), memory_remedy="use less")
