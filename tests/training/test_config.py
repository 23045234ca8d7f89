import pytest
import torch

from refseg_fast import cli, devices
from refseg_fast.errors import InputError
from refseg_fast.models import build_model, model_preset
from refseg_fast.training.objective import build_optimizer, summed_loss
from tests.launch import parse_config


def test_presets_files_and_flags(tmp_path):
    assert (parse_config([]).run.preset, parse_config(["--data", "x"]).run.preset) == ("tiny", "small")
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
        (["--preset", "huge"], "choose from tiny, small, paper"),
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
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(InputError, match=message):
        parse_config(arguments)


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
