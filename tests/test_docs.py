"""The manual's Python and the docstrings' examples run, its commands parse, and its links lead somewhere."""

import doctest
import functools
import inspect
import pkgutil
import re
import shlex
import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import refseg_fast
from refseg_fast import evaluate, models, nn, ops, predict, train
from refseg_fast.data.datasets import DataConfig, open_split
from refseg_fast.data.shapes import ShapeScene
from refseg_fast.inference.base_segmenter import BaseSegmenter
from refseg_fast.models import build_model
from tests.launch import finish, forget_precision, parse_config, start
from tests.pretrained import downloaded

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
API = re.findall(
    r"^::: (\S+)", "".join(page.read_text() for page in sorted(ROOT.glob("docs/api/*.md"))), re.M
)


def blocks(language):
    found = (
        (name, re.findall(f"```{language}\n(.*?)```", page.read_text(), re.S)) for name, page in PAGES.items()
    )
    return [
        pytest.param(block, id=f"{name}-{number}")
        for name, page in found
        for number, block in enumerate(page)
    ]


@pytest.fixture
def user_folder(trained, tmp_path, monkeypatch):
    shutil.copytree(trained["vlt"], tmp_path / "runs" / "vlt-tiny")
    (tmp_path / "photos").mkdir()
    for name in ("photo.jpg", "photos/park.jpg"):
        Image.fromarray(ShapeScene("val", 0).image()).save(tmp_path / name)
    (tmp_path / "photos" / "data.csv").write_text("image,text,mask\n")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("block", blocks("python"))
def test_python(block, user_folder, request):
    if "refseg_fast.trees" in block:
        request.getfixturevalue("tree_parser")
    forget_precision()
    downloaded(lambda: exec(textwrap.dedent(block), {"__name__": "__main__"}))


def test_the_api_reference_has_every_public_name():
    listed = [pkgutil.resolve_name(name) for name in API]
    for package in (nn, ops, models):
        assert [name for name in package.__all__ if getattr(package, name) not in listed] == []


@pytest.mark.parametrize("name", API)
def test_docstrings(name, user_folder, request):
    documented = pkgutil.resolve_name(name)
    assert documented.__doc__
    if name.startswith("refseg_fast.trees"):
        request.getfixturevalue("tree_parser")
    if name.startswith("refseg_fast.exporting.export"):
        pytest.importorskip("onnxscript", reason='pip install "refseg_fast[export]"')
    # A segmenter inherits its documented methods.
    owners = [documented, BaseSegmenter] if name.endswith(".Segmenter") else [documented]
    imported = {"np": np, "torch": torch, "refseg_fast": refseg_fast, "ops": ops}
    tests = [test for owner in owners for test in doctest.DocTestFinder().find(owner, globs=imported)]
    if inspect.isfunction(documented) or name.startswith("refseg_fast.nn"):
        assert any(test.examples for test in tests)
    report = []
    for test in tests:
        doctest.DocTestRunner(verbose=False).run(test, out=report.append)
    assert not report, "".join(report)


def test_adding_a_model_as_the_manual_says(tmp_path):
    page = PAGES["extending.md"].read_text()
    (tmp_path / "my_models.py").write_text(textwrap.dedent(re.search("```python\n(.*?)```", page, re.S)[1]))
    for command in re.findall(r"^ +python (-m .*)", page, re.M):
        out, _ = finish(start(*shlex.split(command), "--device", "cpu", cwd=tmp_path))
    assert (tmp_path / out.strip()).is_file()


@pytest.mark.parametrize("block", blocks("bash"))
def test_commands(block, user_folder, monkeypatch):
    monkeypatch.setattr("refseg_fast.scoring.evaluate", lambda **options: None)
    commands = {"train": parse_config, "evaluate": evaluate.main, "predict": predict.main}
    for name, arguments in re.findall(r"python -m refseg_fast\.(train|evaluate|predict)(.*)", block):
        command = train.main if "--print_config" in arguments else commands[name]
        downloaded(functools.partial(command, shlex.split(arguments, comments=True)))


@pytest.mark.parametrize("block", blocks("yaml"))
def test_config_files(block, tmp_path):
    (tmp_path / "config.yaml").write_text(block)
    assert parse_config(["--config", str(tmp_path / "config.yaml")]) != parse_config([])


@pytest.mark.parametrize("block", blocks("json"))
def test_own_data(block, tmp_path):
    (tmp_path / "data.jsonl").write_text(block)
    for number, name in enumerate(re.findall(r'"(\w+/[^"]+)"', block)):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (100, 100), 2 if "mask" in name else 40 * number).save(tmp_path / name)
    splits = (
        open_split(DataConfig(data=str(tmp_path / "data.jsonl")), name, "rules") for name in ("train", "val")
    )
    assert sum(split.expression_count for split in splits) == 4


@pytest.mark.parametrize(
    ("model", "flags"), re.findall(r"^\| (VLT|LSCM) \d.*`(--.*)` \|$", PAGES["papers.md"].read_text(), re.M)
)
def test_every_row_of_the_papers_builds(model, flags):
    paper = ["--preset", "paper", "--model", model.lower()]
    config = parse_config(paper + flags.split())
    assert config != parse_config(paper)
    with torch.device("meta"):
        build_model(config.model, 10)


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    prose = re.sub("```.*?```", "", PAGES[name].read_text(), flags=re.S)
    for target in re.findall(r"\]\((?!http)([^)#]+)", prose):
        assert (PAGES[name].parent / target).exists()
