"""Times an operator's backends on the current GPU, and stores their order as that card's default."""

import functools
import statistics
from collections.abc import Callable

import torch

from refseg_fast.ops import trials
from refseg_fast.ops.cases import make_case
from refseg_fast.ops.registry import BACKENDS, OPERATORS

_CALLS_PER_GRAPH, _ROUNDS = 5, 7


def tune(name: str, dtype: torch.dtype) -> dict[str, float]:
    """The seconds that the formula and each trusted kernel take for the operator's cases, fastest first."""
    operator, device = OPERATORS[name], torch.device("cuda", torch.cuda.current_device())
    usable = [b for b in operator.kernels if BACKENDS[b].device_type == "cuda" and not BACKENDS[b].unusable]
    trusted = [b for b in usable if all(outcome.passed for outcome in trials.compare(name, b, device, dtype))]
    if not trusted:
        return {}
    seconds = dict.fromkeys([*trusted, "torch"], 0.0)
    for variant in operator.cases:
        case = make_case(variant, **operator.typical_shape._asdict(), dtype=dtype, device=device)
        grads = case.random_grads()
        for backend in seconds:
            seconds[backend] += replay_seconds(functools.partial(case.run, backend, grads))
    order = sorted(seconds, key=seconds.__getitem__)
    trials.record_ranking(name, device, dtype, order)
    return {backend: seconds[backend] for backend in order}


def replay_seconds(function: Callable[[], object]) -> float:
    """The median time of a call on the GPU alone, without the host's time to launch it."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(_CALLS_PER_GRAPH):
            function()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_ROUNDS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / 1e3 / _CALLS_PER_GRAPH
