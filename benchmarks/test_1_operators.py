"""Each operator against eager PyTorch, torch.compile, SDPA and oneDNN's convolution.

With ATEN_CPU_CAPABILITY=avx2, every side is held to AVX2.
"""

import functools
import os

import pytest
import torch
import torch.nn.functional as F

from benchmarks import measure
from benchmarks.measure import DEVICE, MAIN_DTYPE, OTHER_DTYPE
from refseg_fast import ops
from refseg_fast.ops.cases import make_case, variants
from refseg_fast.ops.registry import BACKENDS
from refseg_fast.reference import ops as reference

if os.environ.get("ATEN_CPU_CAPABILITY") == "avx2":
    # Each library reads its variable at its first use, which is still to come.
    os.environ.update(
        ONEDNN_MAX_CPU_ISA="AVX2", MKL_ENABLE_INSTRUCTIONS="AVX2", TORCHINDUCTOR_CPP_MARCH="x86-64-v3"
    )

VARIANTS = ("query_attention", "propagate", "gather", "distribute", "distribute_normalized")
GPU_BACKENDS = [name for name in ("cuda", "triton") if DEVICE.type == "cuda" and not BACKENDS[name].unusable]
# The large batch, rows (queries or pixels) and channels.
PIXEL_BATCH = 32 if DEVICE.type == "cuda" else 8
PAPER_SHAPES = {"query_attention": (32, 16, 256), "propagate": (32, 0, 1000)} | dict.fromkeys(
    VARIANTS[2:], (PIXEL_BATCH, 1600, 1000)
)
# A little off the papers', so that no size is a multiple of a block.
NEARBY_SHAPES = {"query_attention": (28, 15, 248), "propagate": (28, 0, 984)} | dict.fromkeys(
    VARIANTS[2:], (6, 1520, 984)
)
# Batch, words, rows, channels.
OTHER_SHAPES = [(6, 1, 169, 2048), (3, 64, 900, 2048), (2, 9, 14_400, 64), (4, 33, 2704, 300)]

each_dtype = pytest.mark.parametrize("dtype", [MAIN_DTYPE, OTHER_DTYPE], ids=measure.dtype_name)


def _sdpa(case):
    mask = case.options["word_mask"]
    if case.operator == "query_attention":
        inputs, mask = case.inputs, None if mask is None else mask[:, None, None]
        return F.scaled_dot_product_attention(*(t[:, None] for t in inputs), mask)[:, 0]
    words, pixels = (t[:, None] for t in case.inputs)
    return F.scaled_dot_product_attention(words, pixels, pixels)[:, 0]


def _convolved(rows, weight):
    """`rows @ weight.T` on oneDNN, which with AMD's AVX-512 is twice as fast as a float32 `mm`."""
    image = rows.contiguous()[None, None].permute(0, 3, 1, 2)
    return F.conv2d(image, weight[:, :, None, None]).permute(0, 2, 3, 1).flatten(0, 2)


def _by_convolutions(case):
    """A sample at a time, as each has its own words, and on its real words alone."""
    mask, results = case.options["word_mask"], []
    words = case.inputs[0 if case.operator == "gather" else 1].shape[1]
    lengths = [words] * len(case.inputs[0]) if mask is None else mask.sum(1).tolist()
    for length, first, second, *third in zip(lengths, *case.inputs, strict=True):
        scale = second.shape[1] ** -0.5
        if case.operator == "query_attention":
            weights = _convolved(first, second[:length] * scale).softmax(1)
            results.append([_convolved(weights, third[0][:length].T)])
        elif case.operator == "gather":
            attention = _convolved(second, first[:length] * scale).T.softmax(1)
            results.append([F.pad(t, (0, 0, 0, words - length)) for t in (attention @ second, attention)])
        else:
            pixels = _convolved(first[:length].T, second[:length].T)
            results.append([F.normalize(pixels, eps=1e-6) if case.options["normalize"] else pixels])
    return tuple(torch.stack(r) if len(r) > 1 else r[0][None] for r in zip(*results, strict=True))


def _on_backend(backend, function):
    def run(*inputs, **options):
        with ops.use_backend(backend):
            return function(*inputs, **options)

    return run


def _sides(case, backward, compiled, convolutions, result_count):
    """SDPA has only the first result, so it is a peer only where the second goes unused."""
    operator = getattr(reference, case.operator)
    forms = {"ours": getattr(ops, case.operator), "eager": operator}
    forms |= {backend: _on_backend(backend, forms["ours"]) for backend in GPU_BACKENDS}
    if compiled:
        torch.compiler.reset()
        forms["compiled"] = torch.compile(operator, dynamic=False)
    forwards = {name: functools.partial(form, *case.inputs, **case.options) for name, form in forms.items()}
    if convolutions:
        forwards["oneDNN"] = functools.partial(_by_convolutions, case)
    if case.operator in ("query_attention", "gather") and result_count == 1:
        forwards["SDPA"] = functools.partial(_sdpa, case)
    leaves, grads = [t for t in case.inputs if t.requires_grad], case.random_grads()[:result_count]
    real = case.options["word_mask"] if case.operator in ("gather", "propagate") else None
    if real is not None:
        grads = [grad * real[:, :, None] for grad in grads]

    def run(forward):
        results = forward()
        results = results[:result_count] if isinstance(results, tuple) else (results,)
        if not backward:
            return results[:1]
        return (results[0], *torch.autograd.grad(results, leaves, grads))

    sides = {name: functools.partial(run, forward) for name, forward in forwards.items()}
    for side in sides.values():
        found, expected = ([r[0] if real is None else r[0][real], *r[1:]] for r in (side(), sides["ours"]()))
        if case.options.get("normalize") and case.inputs[0].shape[1] == 1:
            del found[1:2], expected[1:2]  # One word's attention has no effect, so its gradient is rounding.
        measure.assert_agree(found, expected, case.inputs[1].dtype)
    return sides


def _floor(case, rows, backward):
    """From the products that the formula needs on the real words, and one pass over each tensor each way."""
    mask, (first, second) = case.options["word_mask"], case.inputs[:2]
    batch, words, channels = (first if case.operator == "gather" else second).shape
    lengths = torch.full((batch,), words) if mask is None else mask.sum(1).cpu()
    real = int(lengths.sum())
    pairs = int(lengths.square().sum()) if case.operator == "propagate" else real * rows
    products = (1 if case.operator == "distribute" else 2) * (3 if backward else 1)
    inputs, results = {
        "query_attention": (batch * rows + 2 * real, batch * rows),
        "propagate": (3 * real, real),
        "gather": (batch * rows + real, real),
        "distribute": (real, batch * rows),
    }[case.operator]
    row_bytes, passes = (
        channels * second.element_size(),
        (3 * inputs + 2 * results if backward else inputs + results),
    )
    footprint = (inputs + results) * (2 if backward else 1) * row_bytes
    # Without bfloat16 instructions, float32's rate is the higher.
    return min(
        measure.floor_seconds(2 * products * pairs * channels, passes * row_bytes, footprint, dtype)
        for dtype in {second.dtype, torch.float32}
    )


def _row(
    compare,
    section,
    variant,
    shape,
    *,
    real=False,
    backward=True,
    dtype=MAIN_DTYPE,
    compiled=True,
    result_count=1,
    **details,
):
    batch, words, rows, channels = shape
    mask = measure.real_word_mask(batch) if real else None
    sizes = {"batch": batch, "words": mask.shape[1] if real else words, "rows": rows, "channels": channels}
    case = make_case(variant, **sizes, word_mask=mask, dtype=dtype, device=DEVICE).map(
        lambda t: t.requires_grad_(backward)
    )
    # In bfloat16, `bmm` is oneDNN's already.
    convolutions = DEVICE.type == "cpu" and dtype == torch.float32 and variant != "propagate" and rows > 100
    sides = _sides(case, backward, compiled, convolutions, result_count)
    size = "" if variant == "propagate" else f" {'Q' if variant == 'query_attention' else 'N'}={rows}"
    work = f"{variant} B={batch} T={'real' if real else words}{size} C={channels}"
    work += ", both results" if result_count == 2 else ""
    memory = [measure.peak_bytes(sides[name]) for name in ("ours", "eager")]
    section = f"{section}, {measure.dtype_name(dtype)}"
    backend = ops.backend_for(case.operator, *case.inputs, **case.options)
    work += " (on torch)" if backend == "torch" else ""
    compare(
        section,
        work,
        sides,
        rounds=9,
        replayed=True,
        floor=_floor(case, rows, backward),
        memory=memory,
        backend=backend,
        **details,
    )


def _targets(variant, dtype):
    """For a row of a large batch, forward and backward: its own target, and that of such rows' mean."""
    if DEVICE.type == "cpu":
        return {"target": 2, "in_mean": 3} if dtype == MAIN_DTYPE else {"target": 1.5, "in_mean": 2.5}
    if dtype != MAIN_DTYPE:
        return {"target": 1}
    return {"target": 1.2} if variant == "distribute" else {"target": 2, "in_mean": 3}


def _paper_row(compare, variant, real, dtype, **details):
    batch, rows, channels = PAPER_SHAPES[variant]
    shape, details = (batch, 20, rows, channels), details | _targets(variant, dtype)
    _row(compare, "Operators, forward + backward", variant, shape, real=real, dtype=dtype, **details)


@pytest.mark.parametrize("real", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_paper_shapes(compare, variant, real):
    headline = variant != "distribute" and f"{variant}, {'RefCOCO lengths' if real else '20 words'}"
    _paper_row(compare, variant, real, MAIN_DTYPE, headline=headline)


@pytest.mark.parametrize("real", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", [OTHER_DTYPE], ids=measure.dtype_name)
def test_other_precision(compare, dtype, variant, real):
    _paper_row(compare, variant, real, dtype)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the GPU's targets are on the papers' shapes")
@pytest.mark.parametrize("real", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
@each_dtype
def test_nearby_shapes(compare, dtype, variant, real):
    batch, rows, channels = NEARBY_SHAPES[variant]
    _row(
        compare,
        "Nearby shapes, forward + backward",
        variant,
        (batch, 19, rows, channels),
        real=real,
        dtype=dtype,
        result_count=2 if variant == "gather" else 1,
        **_targets(variant, dtype),
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_one_sample(compare, variant):
    shape, target = (1, 20, *PAPER_SHAPES[variant][1:]), 1 if variant == "distribute" else 1.5
    _row(compare, "One sample, forward + backward", variant, shape, target=target)


@pytest.mark.parametrize(("large", "real"), [(True, False), (True, True), (False, False)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_forward(compare, variant, large, real):
    batch, rows, channels = PAPER_SHAPES[variant]
    shape, target = (batch if large else 1, 20, rows, channels), 1 if variant == "distribute" else 1.5
    _row(compare, "Operators, forward", variant, shape, real=real, backward=False, target=target)


@pytest.mark.parametrize("shape", OTHER_SHAPES, ids=str)
@pytest.mark.parametrize("variant", VARIANTS)
@each_dtype
def test_other_shapes(compare, request, dtype, variant, shape):
    """Compiling these 40 peers takes minutes, so they come with the compiled models."""
    slow = request.config.getoption("--compiled-models")
    _row(compare, "Other shapes, forward + backward", variant, shape, dtype=dtype, compiled=slow, target=1)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="on a CPU, the modules' rows show these")
@pytest.mark.parametrize("variant", [name for name in variants("triton") if name not in VARIANTS])
def test_pointwise(compare, variant):
    """The peers are the formula, eager and compiled."""
    shape = variants()[variant].typical_shape
    case = make_case(variant, **shape._asdict(), dtype=MAIN_DTYPE, device=DEVICE)
    operator, grads = variants()[variant], case.random_grads()
    torch.compiler.reset()
    formulas = {"eager": operator.formula, "compiled": torch.compile(operator.formula, dynamic=False)}

    def by_formula(name):
        operator.formula = formulas[name]
        try:
            return case.run("torch", grads)
        finally:
            operator.formula = formulas["eager"]

    sides = {"ours": lambda: case.run(None, grads)} | {
        name: functools.partial(by_formula, name) for name in formulas
    }
    for side in sides.values():
        measure.assert_agree(side(), sides["ours"](), MAIN_DTYPE)
    work = f"{variant} B={shape.batch} N={shape.rows} C={shape.channels}"
    compare(f"Pointwise operators, {measure.dtype_name(MAIN_DTYPE)}", work, sides, rounds=9, replayed=True)
