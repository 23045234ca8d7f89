"""Time, memory and this machine's ceilings."""

import functools
import time

import torch
import torch.nn.functional as F

from refseg_fast.devices import fastest_precision
from refseg_fast.ops.tuning import replay_seconds

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The precision in which the targets are set, then the other one.
MAIN_DTYPE, OTHER_DTYPE = (
    (torch.bfloat16, torch.float32) if DEVICE.type == "cuda" else (torch.float32, torch.bfloat16)
)
SHORTEST_ROUND = 0.01


def has_bfloat16(device):
    return fastest_precision(device) == "bfloat16"


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


def _repeat(function, count):
    for _ in range(count):
        function()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def _seconds(function, count=1):
    start = time.perf_counter()
    _repeat(function, count)
    return (time.perf_counter() - start) / count


def _calls_per_round(side):
    first = _seconds(side)
    return 1 if first > 10 * SHORTEST_ROUND else max(1, int(SHORTEST_ROUND / min(first, _seconds(side))))


def interleaved(benchmark, sides, rounds):
    """Each side's seconds per call in each round. The callers have warmed every side up."""
    counts = {name: _calls_per_round(side) if rounds > 7 else 1 for name, side in sides.items()}
    peers = {name: [] for name in sides if name != "ours"}

    def time_peers():
        for name, times in peers.items():
            times.append(_seconds(sides[name], counts[name]))

    def time_ours():
        ours.append(_seconds(sides["ours"], counts["ours"]))

    ours = []
    if benchmark.disabled:  # As it is under xdist.
        for _ in range(rounds):
            time_peers()
            time_ours()
    else:
        benchmark.pedantic(time_ours, setup=time_peers, rounds=rounds)
    return {"ours": ours} | peers


def replayed(sides):
    return {name: replay_seconds(side) for name, side in sides.items()}


def _best_seconds(function):
    count = max(1, int(SHORTEST_ROUND / min(_seconds(function), _seconds(function))))
    return min(_seconds(function, count) for _ in range(7))


@functools.cache
def peak_flops(dtype):
    """Of a large 1×1 convolution, which reaches the faster library."""
    pixels = torch.randn(8 if DEVICE.type == "cpu" else 64, 20, 20, 1024, dtype=dtype, device=DEVICE).permute(
        0, 3, 1, 2
    )
    weight = torch.randn(1024, 1024, 1, 1, dtype=dtype, device=DEVICE)
    return 2 * pixels.numel() * 1024 / _best_seconds(lambda: F.conv2d(pixels, weight))


@functools.cache
def bandwidth(size):
    """Bytes read and written per second by a copy of `size` bytes, so from the same level of cache."""
    source = torch.ones(size // 4, device=DEVICE)
    target = torch.empty_like(source)
    return 2 * size / _best_seconds(lambda: torch.neg(source, out=target))


def floor_seconds(flops, traffic, footprint, dtype):
    """The least time that the arithmetic, or the memory traffic, would take on its own."""
    size = max(1, round(footprint / 2**21)) * 2**20
    return max(flops / peak_flops(dtype), traffic / bandwidth(size))


def peak_bytes(function):
    """The most that torch's allocator holds during the call, above what it held before."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        function()
    changes = sorted(
        (e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]"
    )
    return int(torch.tensor([0, *(size for _, size in changes)]).cumsum(0).max())


def activation_bytes(forward, model):
    """What the forward pass keeps for the backward, the parameters aside."""
    kept = {}

    def pack(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = forward()
    own = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return result, sum(size for address, size in kept.items() if address not in own)


def assert_agree(found, expected, dtype, float32_tolerance=5e-3):
    for ours, theirs in zip(found, expected, strict=True):
        tolerance = float32_tolerance if dtype == torch.float32 else 0.1
        # A gradient that is zero in theory, as through a softmax over one word, is rounding alone.
        size = theirs.float().norm() if theirs.any() else max(t.float().norm() for t in expected)
        assert (ours.float() - theirs.float()).norm() <= tolerance * size


# The share of RefCOCO's validation sentences with 1, 2, 3 … words, in thousandths.
REFCOCO_LENGTHS = (92, 266, 235, 162, 96, 57, 37, 21, 14, 8, 4, 3, 1, 1)


def real_word_mask(batch):
    """Lengths at evenly spaced quantiles of RefCOCO's, shuffled, and padded to the longest."""
    quantiles = (torch.arange(batch) + 0.5) / batch * sum(REFCOCO_LENGTHS)
    lengths = torch.searchsorted(torch.tensor(REFCOCO_LENGTHS).cumsum(0), quantiles) + 1
    lengths = lengths[torch.randperm(batch, generator=torch.Generator().manual_seed(0))]
    return torch.arange(lengths.max()) < lengths[:, None]
