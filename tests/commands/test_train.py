import re

import pytest
import yaml

from refseg_fast import train
from tests.launch import parse_config


@pytest.fixture
def printed(tmp_path, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.chdir(tmp_path)
        assert train.main(arguments) == 0
        assert not list(tmp_path.iterdir())
        return capsys.readouterr().out

    return run


def test_print_config_gives_the_resolved_settings_and_stops(printed):
    flags = ["--model", "lscm", "--preset", "paper", "--lscm.alpha", "0.3"]
    text = printed("--print_config", *flags)
    settings = yaml.safe_load(text)
    assert (settings["lscm"]["alpha"], settings["image_size"], settings["max_steps"]) == (0.3, 320, 700_000)
    assert "vlt" not in settings
    assert parse_config(["--config", text]) == parse_config(flags)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], {"image_size": "64", "vlt.channels": "64", "lscm.channels": "32", "recipe.batch_size": "64"}),
        (["--data", "x", "--resume"], {"image_size": "448", "additions.refine": "2"}),
        (["--preset", "paper"], {"image_size": "416", "text.max_words": "15", "lscm.channels": "1000"}),
        (["--preset", "paper", "--model", "lscm"], {"image_size": "320", "recipe.batch_size": "1"}),
        (["--model", "examples.own_model.PixelMatch"], {"head.channels": "64"}),
    ],
)
def test_help_shows_the_chosen_preset_s_defaults(printed, flags, expected):
    options = printed("--help", *flags).partition("options:")[2]
    for name, value in expected.items():
        assert re.search(rf"\n  --{name} .*?default:\s+([^)]*)\)", options, re.S)[1] == value


def test_flags_override_files_wherever_they_stand():
    config = parse_config(["--seed", 1, "--config", "seed: 2\nepochs: 2", "--config", "epochs: 3"])
    assert (config.run.seed, config.run.epochs) == (1, 3)


def test_a_run_s_config_file_serves_the_other_model_too():
    flags = ["--seed", 7, "--preset", "small"]
    config = parse_config(["--config", parse_config(flags).yaml(), "--model", "lscm"])
    assert config == parse_config([*flags, "--model", "lscm"])


def test_a_run_s_config_file_without_additions_gets_none():
    stored = parse_config([]).settings()
    assert stored.pop("additions")["refine"]
    assert not parse_config(["--config", yaml.safe_dump(stored)]).model.additions.is_used


def test_a_section_s_own_file_and_a_file_of_comments(tmp_path):
    (tmp_path / "recipe.yaml").write_text("learning_rate: 1e-4")
    (tmp_path / "empty.yaml").write_text("# Nothing yet.")
    config = parse_config(["--recipe", tmp_path / "recipe.yaml", "--config", tmp_path / "empty.yaml"])
    assert config == parse_config(["--config", "recipe: {learning_rate: 1e-4}"]) != parse_config([])
