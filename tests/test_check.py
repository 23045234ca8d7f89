"""`python -m refseg_fast.check`."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from refseg_fast import check, cli, ops
from refseg_fast.errors import InputError
from refseg_fast.ops.cases import variants
from refseg_fast.ops.registry import BACKENDS, CPU


def row_of(variant, report):
    return next(line.split()[1:] for line in report.splitlines() if line.split()[:1] == [variant])


def replace_kernel(monkeypatch, name, replacement):
    lookup = CPU.kernel
    monkeypatch.setattr(CPU, "kernel", lambda asked: replacement if asked == name else lookup(asked))


def test_reports_versions_and_every_backend():
    command = [sys.executable, "-m", "refseg_fast.check"]
    report = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    assert f"torch {torch.__version__}" in report
    for name, backend in BACKENDS.items():
        assert f"{name}: " + (f"not usable: {backend.unusable}" if backend.unusable else "usable") in report
    for variant in variants("cpu"):
        assert [float(share) <= 1 for share in row_of(variant, report)] == [True] * 3


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("name", ["gather", "gather_backward"])
@pytest.mark.parametrize("factor", [1.05, torch.nan])
def test_a_planted_mismatch_exits_non_zero(name, factor, monkeypatch, capsys):
    right = CPU.kernel(name)
    replace_kernel(monkeypatch, name, lambda *inputs: tuple(t * factor for t in right(*inputs)))
    monkeypatch.setattr(cli, "keep_memory_warm", lambda: None)
    monkeypatch.setattr(sys, "argv", ["check", "--backend", "cpu", "--operator", "gather", "propagate"])
    with pytest.raises(SystemExit) as ending:
        runpy.run_module("refseg_fast.check", run_name="__main__")
    assert ending.value.code == 1
    report = capsys.readouterr().out
    assert row_of("gather", report).count("MISMATCH") == 3
    assert "MISMATCH" not in row_of("propagate", report)


def test_a_kernel_that_raises_fails_and_the_rest_still_run(monkeypatch, capsys):
    def broken(*inputs):
        raise RuntimeError("no kernel image")

    replace_kernel(monkeypatch, "query_attention", broken)
    assert check.main(["--backend", "cpu"]) == 1
    report = capsys.readouterr().out
    assert "no kernel image" in report
    assert float(row_of("distribute", report)[0]) <= 1


def test_a_refusal_is_explained_and_is_no_failure(monkeypatch, capsys):
    monkeypatch.setattr(
        CPU, "refusal", lambda sizes, device, dtype: "too small" if dtype == torch.float16 else None
    )
    assert check.main(["--backend", "cpu"]) == 0
    report = capsys.readouterr().out
    assert row_of("gather", report)[2] == "refused"
    assert "too small" in report


def test_no_usable_backend_claims_no_match(monkeypatch, capsys):
    monkeypatch.setattr(CPU, "unusable", "it is not compiled")
    assert check.main(["--backend", "cpu"]) == 1
    assert "Nothing was compared for cpu" in capsys.readouterr().out


def test_every_operator_is_covered():
    operators = {name for name in ops.__all__ if name.islower()} - {
        "backend_for",
        "tree_adjacency",
        "use_backend",
    }
    assert {operator.name for name in BACKENDS for operator in variants(name).values()} == operators


def test_mistakes(monkeypatch):
    with pytest.raises(InputError, match="unknown operator 'gahter'"):
        check.main(["--operator", "gahter"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="no GPU"):
        check.main(["--tune"])


@pytest.mark.parametrize(("capability", "name"), [("default", "baseline"), ("avx2", "avx2")])
def test_the_kernels_follow_torch_s_instruction_set(capability, name):
    if name not in CPU.instruction_sets():
        pytest.skip(f"this processor has no {name}")
    command = [sys.executable, "-m", "refseg_fast.check", "--backend", "cpu", "--operator", "gather"]
    environment = os.environ | {"ATEN_CPU_CAPABILITY": capability}
    report = subprocess.check_output(command, cwd=Path(__file__).parents[1], env=environment, text=True)
    assert f"cpu: usable (instruction set {name})" in report
