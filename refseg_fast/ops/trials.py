"""Tries a GPU kernel against the formula before it becomes the default, and remembers what was found.

A card has one JSON file in the cache folder for each version of the kernels, torch and Triton. It holds the
verdicts, and the order of the backends that `python -m refseg_fast.check --tune` measured.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from refseg_fast._native import NativeUnavailable, bindings
from refseg_fast._torch_private import constant_when_compiled
from refseg_fast.files import write_atomically
from refseg_fast.ops.cases import relative_error, trial_case
from refseg_fast.ops.registry import BACKENDS, OPERATORS, BackendError

PASSED = "passed"

_trusted: dict[tuple[str, str, torch.device, torch.dtype], bool] = {}
_reported: set[tuple[str, str]] = set()


@constant_when_compiled
def is_trusted(
    operator: str, backend: str, device: torch.device, dtype: torch.dtype, compiling: bool
) -> bool:
    key = (operator, backend, device, dtype)
    if key in _trusted:
        return _trusted[key]
    verdict = _stored(device).get(_entry(operator, dtype, backend))
    # A compiled graph cannot fall back later, so what passed once must be seen to build today.
    if verdict is None or (compiling and verdict == PASSED):
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False
        # A new thread has none of the caller's modes: autocast, no_grad, fake tensors or a tracer.
        with ThreadPoolExecutor(1) as pool:
            verdict = _verdict(pool.submit(compare, *key).result())
    _trusted[key] = True
    if verdict != PASSED:
        set_aside(*key, verdict)
    return _trusted[key]


class Outcome(NamedTuple):
    """Of one case."""

    error: float | None
    """As a share of what rounding explains. None if the kernel did not run, and `note` then says why."""
    note: str = ""
    refused: bool = False
    lasting: bool = True
    """False for a failure that may be gone at the next start, such as a missing compiler."""

    @property
    def passed(self) -> bool:
        return self.error is not None and self.error <= 1


def compare(operator: str, backend: str, device: torch.device, dtype: torch.dtype) -> list[Outcome]:
    """Tries a kernel on each of its operator's cases, and remembers a verdict that will last."""
    outcomes = [_outcome(variant, backend, device, dtype) for variant in OPERATORS[operator].cases]
    if BACKENDS[backend].needs_trial and all(outcome.lasting for outcome in outcomes):
        _store(device, _entry(operator, dtype, backend), _verdict(outcomes))
    return outcomes


def _outcome(variant: str, backend: str, device: torch.device, dtype: torch.dtype) -> Outcome:
    try:
        # The caller may be autograd's own thread for this device.
        with torch.autograd.set_multithreading_enabled(False):
            return Outcome(relative_error(trial_case(variant, dtype, device), backend))
    except BackendError as error:
        return Outcome(None, str(error), refused=True, lasting=False)
    except Exception as error:
        # A bad access ends this process's use of the card, so the next one must not try again.
        return Outcome(None, cause_of(error), lasting=isinstance(error, torch.AcceleratorError))


def _verdict(outcomes: list[Outcome]) -> str:
    failed = next((outcome for outcome in outcomes if not outcome.passed), None)
    if failed is None:
        return PASSED
    return failed.note or f"a wrong result: {failed.error:.3g} times the error that rounding explains"


def cause_of(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def set_aside(operator: str, backend: str, device: torch.device, dtype: torch.dtype, cause: str) -> None:
    """For the rest of this process. One cause, such as a broken compiler, gets one line."""
    _trusted[operator, backend, device, dtype] = False
    kind = (backend, cause.partition(":")[0])
    if kind not in _reported:
        _reported.add(kind)
        print(
            f"refseg_fast: the {backend} backend is set aside for {operator} ({cause}). "
            "`python -m refseg_fast.check` tries it again.",
            file=sys.stderr,
        )


@constant_when_compiled
def ranking(operator: str, device: torch.device, dtype: torch.dtype) -> tuple[str, ...]:
    """The backends, fastest first, if they were timed on this card."""
    return tuple(_stored(device).get(_entry(operator, dtype, "ranking"), ()))


def record_ranking(operator: str, device: torch.device, dtype: torch.dtype, backends: list[str]) -> None:
    _store(device, _entry(operator, dtype, "ranking"), backends)


def _entry(operator: str, dtype: torch.dtype, subject: str) -> str:
    return f"{operator} {dtype} {subject}"


def record_file(device: torch.device) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "refseg_fast"
    # Fake tensors, as in an export, may name a card that is not there.
    card = torch.cuda.get_device_name(device) if device.type == "cuda" and torch.cuda.is_available() else ""
    digest = hashlib.sha256(f"{card} {_versions()}".encode()).hexdigest()[:24]
    return Path(os.environ.get("REFSEG_FAST_CACHE") or home) / f"kernels-{digest}.json"


@functools.cache
def _versions() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    versions = [hashlib.sha256(sources).hexdigest(), torch.__version__]
    with contextlib.suppress(NativeUnavailable):
        versions.append(bindings().source_digest)
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        versions.append(importlib.metadata.version("triton"))
    return " ".join(versions)


def _read(device: torch.device) -> dict[str, Any]:
    try:
        return dict(json.loads(record_file(device).read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}


_stored = functools.cache(_read)


def _store(device: torch.device, entry: str, value: object) -> None:
    _stored(device)[entry] = value
    # Without a cache folder, every process makes its own trials.
    with contextlib.suppress(OSError):
        record_file(device).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(record_file(device), json.dumps(_read(device) | {entry: value}, indent=1))
