"""A backend must match the formula before it is the default, and gives way to the next if it ever fails."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from refseg_fast import check, ops
from refseg_fast.ops import registry, trials
from refseg_fast.ops.backend import Backend
from refseg_fast.ops.cases import make_case, relative_error
from refseg_fast.ops.choice import Kernel
from refseg_fast.ops.registry import BACKENDS, CPU, OPERATORS


class Planted(Backend):
    """The CPU kernels as an untried backend, with `faults` for some of them."""

    name, device_type = "triton", "cpu"

    def __init__(self):
        self.faults, self.calls = {}, []

    def kernel(self, name):
        def run(*inputs):
            self.calls.append(name)
            return self.faults.get(name, lambda results: results)(CPU.kernel(name)(*inputs))

        return run


def wrong(results):
    return tuple(result * 1.05 for result in results)


def crashing(results):
    raise RuntimeError("ptxas: no such\nfile")


def restart():
    for memory in (trials._trusted, trials._reported):
        memory.clear()
    trials._stored.cache_clear()


@pytest.fixture
def planted(monkeypatch, tmp_path):
    monkeypatch.setenv("REFSEG_FAST_CACHE", str(tmp_path))
    monkeypatch.setitem(BACKENDS, "triton", Planted())
    monkeypatch.setattr(OPERATORS["gather"], "kernels", {"triton": Kernel(), "cpu": Kernel()})
    restart()
    yield BACKENDS["triton"]
    restart()


def call(dtype=torch.float32):
    """The default's result must be right, whatever has happened. Returns the default."""
    case = make_case("gather", batch=2, words=3, rows=9, channels=8, dtype=dtype)
    assert relative_error(case, None) <= 1
    return ops.backend_for("gather", *case.inputs)


def test_a_right_backend_is_tried_once_for_each_dtype_and_version(planted, monkeypatch, capsys):
    def trials_made(dtype=torch.float32):
        restart()
        planted.calls.clear()
        assert call(dtype) == "triton"
        return planted.calls.count("gather") - 1

    assert [trials_made(), trials_made(), trials_made(torch.bfloat16), trials_made()] == [1, 0, 1, 0]
    monkeypatch.setattr(trials, "_versions", lambda: "another")
    assert trials_made() == 1
    trials.record_file(torch.device("cpu")).write_text('{"cut sho')
    assert trials_made() == 1
    assert not capsys.readouterr().err


@pytest.mark.parametrize("kernel", ["gather", "gather_backward"])
@pytest.mark.parametrize(("fault", "cause"), [(wrong, "a wrong result"), (crashing, "ptxas: no such file")])
def test_a_faulty_backend_is_set_aside_with_one_line(planted, capsys, kernel, fault, cause):
    planted.faults[kernel] = fault
    assert [call(), call(), call(torch.bfloat16)] == ["cpu"] * 3
    (line,) = capsys.readouterr().err.splitlines()
    assert "the triton backend is set aside for gather" in line and cause in line

    # A wrong result is remembered until `check` sees otherwise. A build is tried again at the next start.
    planted.faults.clear()
    restart()
    assert call() == ("cpu" if fault is wrong else "triton")
    assert check.main(["--backend", "triton", "--operator", "gather"]) == 0
    restart()
    assert call() == "triton"


@pytest.mark.parametrize("kernel", ["gather", "gather_backward"])
def test_a_backend_that_passed_and_fails_later_gives_way(planted, capsys, kernel):
    assert call() == "triton"
    planted.faults[kernel] = crashing
    assert call() == "cpu"
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_a_named_backend_does_not_give_way(planted):
    planted.faults["gather_backward"] = crashing
    with pytest.raises(RuntimeError, match="ptxas"):
        relative_error(make_case("gather", batch=1, words=2, rows=3, channels=4), "triton")


def test_the_trial_is_untouched_by_the_caller_s_modes_and_leaves_its_random_numbers(planted):
    words, state = torch.ones(1, 2, 3), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16), torch.device("meta"):
        assert ops.backend_for("gather", words, words) == "triton"
    assert torch.equal(torch.get_rng_state(), state)
    assert list(json.loads(trials.record_file(torch.device("cpu")).read_text()).values()) == ["passed"]


@pytest.mark.parametrize("fault", [None, crashing])
def test_compiled_code_tries_a_remembered_backend_again(planted, fault):
    assert call() == "triton"
    restart()
    torch.compiler.reset()
    planted.faults, planted.calls = {"gather": fault} if fault else {}, []
    words = torch.rand(1, 2, 3)
    found = torch.compile(ops.gather, backend="eager", fullgraph=True)(words, words)
    assert planted.calls == (["gather"] if fault else ["gather", "gather_backward", "gather"])
    with ops.use_backend("torch"):
        torch.testing.assert_close(found, ops.gather(words, words))


def test_the_variable_overrides_the_choice_but_not_the_trial(planted, monkeypatch):
    for name in ("cpu", "torch", "triton"):
        monkeypatch.setattr(registry, "ONLY_BACKEND", name)
        assert call() == name
    planted.faults["gather"] = wrong
    assert call(torch.float16) == "torch"


@pytest.mark.parametrize(("value", "printed"), [("Torch ", "torch"), ("gpu", "choose from cpu, cuda")])
def test_the_variable_is_read(value, printed):
    program = "import torch, refseg_fast.ops as o; print(o.backend_for('gather', *torch.ones(2, 1, 1, 1)))"
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"REFSEG_FAST_BACKEND": value}}
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, **options)
    assert printed in (done.stdout + done.stderr).splitlines()[-1]
