import contextlib
import gc
import importlib.util
import os
import sys
import types
from pathlib import Path

import pytest

from tests.launch import forget_precision, train

SHARED_DATA = Path(os.environ.get("REFSEG_FAST_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
MOST_WORKERS = 4
# They go first, so that no worker is left with one of them at the end.
LONGEST_FILES = ("test_runs", "test_inductor", "test_sanitizer", "test_interpreted", "test_compiled")

# At its default pace, the collector walks all of torch's objects again and again.
gc.set_threshold(50_000, 20, 20)


def is_bare(config):
    return config.args_source == config.ArgsSource.TESTPATHS


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    """A bare `pytest` shares the files among the cores. `-n 0` runs them in one process."""
    option = config.option
    if (
        is_bare(config)
        and getattr(option, "numprocesses", 0) is None
        and not hasattr(config, "workerinput")
        and not option.usepdb
    ):
        option.numprocesses = min(os.cpu_count(), MOST_WORKERS)
        option.dist, option.loadscopereorder = "loadfile", False
        # The workers fill the cores between them, so a thread that waits must sleep and not spin.
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    return (yield)


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: item.path.stem not in LONGEST_FILES)
    if is_bare(config) and not config.option.markexpr:
        for item in items:
            if item.get_closest_marker("toolchain"):
                item.add_marker(pytest.mark.skip("builds the kernels anew: run pytest -m toolchain"))


@pytest.fixture(scope="session")
def shared_data():
    if not (SHARED_DATA / "refer").is_dir():
        pytest.skip("no RefCOCO sample: set REFSEG_FAST_TEST_DATA to a folder that holds refer/")
    return SHARED_DATA


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REFSEG_FAST_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def no_precision_from_another_test():
    if "accelerate.state" in sys.modules:
        forget_precision()


@pytest.fixture(autouse=True)
def the_same_random_numbers_in_every_run():
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(0)


@pytest.fixture(scope="session")
def tree_parser():
    if not importlib.util.find_spec("en_core_web_sm"):
        pytest.skip("no parser: python -m spacy download en_core_web_sm")
    return "en_core_web_sm"


@pytest.fixture(scope="session")
def own_data(tmp_path_factory):
    from tests.datasets import write_json_lines

    return write_json_lines(tmp_path_factory.mktemp("own data"))


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A run folder of each tiny model, trained just long enough for masks that are neither empty nor full."""
    folders = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(importlib.import_module("refseg_fast.data.shapes").SCENES, "val", 10)
        for model in ("vlt", "lscm"):
            folders[model] = tmp_path_factory.mktemp("runs") / model
            train(
                "--model", model, "--out", folders[model], "--recipe.min_steps", 60, "--recipe.batch_size", 16
            )
    return folders


@pytest.fixture
def pretended_graphs(monkeypatch):
    """Makes `Replayed` objects for the CPU, whose graphs call the function again on the captured inputs."""
    import torch

    from refseg_fast import graphs

    def capture(self, inputs):
        targets = [tensor.clone() for tensor in inputs]
        result = self.function(*targets)
        graph = types.SimpleNamespace(replay=lambda: result.copy_(self.function(*targets)))
        return graph, targets, result

    monkeypatch.setattr(graphs.Replayed, "_capture", capture)
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    return lambda function: graphs.Replayed(function, torch.device("cpu"), "this")
