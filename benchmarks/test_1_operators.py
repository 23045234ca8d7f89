"""Each operator against eager PyTorch, torch.compile and SDPA."""

import functools

import pytest
import torch
import torch.nn.functional as F

from benchmarks import measure
from benchmarks.measure import DEVICE, MAIN_DTYPE, OTHER_DTYPE
from refseg_fast import ops
from refseg_fast.ops.cases import make_case, variants
from refseg_fast.ops.registry import BACKENDS
from refseg_fast.reference import ops as reference

VARIANTS = ("query_attention", "propagate", "gather", "distribute", "distribute_normalized")
GPU_BACKENDS = [name for name in ("cuda", "triton") if DEVICE.type == "cuda" and not BACKENDS[name].unusable]
# The large batch, rows (queries or pixels) and channels.
PIXEL_BATCH = 32 if DEVICE.type == "cuda" else 8
PAPER_SHAPES = {"query_attention": (32, 16, 256), "propagate": (32, 0, 1000)} | dict.fromkeys(
    VARIANTS[2:], (PIXEL_BATCH, 1600, 1000)
)
# Batch, words, rows, channels.
OTHER_SHAPES = [(6, 1, 169, 2048), (3, 64, 900, 2048), (2, 9, 14_400, 64), (4, 33, 2704, 300)]


def _sdpa(case):
    mask = case.options["word_mask"]
    if case.operator == "query_attention":
        inputs, mask = case.inputs, None if mask is None else mask[:, None, None]
        return F.scaled_dot_product_attention(*(t[:, None] for t in inputs), mask)[:, 0]
    words, pixels = (t[:, None] for t in case.inputs)
    return F.scaled_dot_product_attention(words, pixels, pixels)[:, 0]


def _on_backend(backend, function):
    def run(*inputs, **options):
        with ops.use_backend(backend):
            return function(*inputs, **options)

    return run


def _sides(case, backward, compiled):
    """Only the first result is used, which is all that SDPA has."""
    operator = getattr(reference, case.operator)
    forms = {"ours": getattr(ops, case.operator), "eager": operator}
    forms |= {backend: _on_backend(backend, forms["ours"]) for backend in GPU_BACKENDS}
    if compiled:
        torch.compiler.reset()
        forms["compiled"] = torch.compile(operator, dynamic=False)
    forwards = {name: functools.partial(form, *case.inputs, **case.options) for name, form in forms.items()}
    if case.operator in ("query_attention", "gather"):
        forwards["SDPA"] = functools.partial(_sdpa, case)
    leaves, grad = [t for t in case.inputs if t.requires_grad], case.random_grads()[0]
    real = case.options["word_mask"] if case.operator in ("gather", "propagate") else None
    if real is not None:
        grad = grad * real[:, :, None]

    def run(forward):
        result = forward()
        result = result[0] if isinstance(result, tuple) else result
        return (result, *torch.autograd.grad(result, leaves, grad)) if backward else (result,)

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
    return measure.floor_seconds(2 * products * pairs * channels, passes * row_bytes, footprint, second.dtype)


def _row(
    compare,
    section,
    variant,
    shape,
    *,
    real=False,
    backward=True,
    dtype=MAIN_DTYPE,
    compiled=False,
    **details,
):
    batch, words, rows, channels = shape
    mask = measure.real_word_mask(batch) if real else None
    sizes = {"batch": batch, "words": mask.shape[1] if real else words, "rows": rows, "channels": channels}
    case = make_case(variant, **sizes, word_mask=mask, dtype=dtype, device=DEVICE).map(
        lambda t: t.requires_grad_(backward)
    )
    sides = _sides(case, backward, compiled)
    size = "" if variant == "propagate" else f" {'Q' if variant == 'query_attention' else 'N'}={rows}"
    work = f"{variant} B={batch} T={'real' if real else words}{size} C={channels}"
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


@pytest.mark.parametrize(("large", "real"), [(True, False), (True, True), (False, False)])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("backward", [True, False])
def test_paper_shapes(compare, backward, variant, large, real):
    batch, rows, channels = PAPER_SHAPES[variant]
    main = backward and large and variant != "distribute"
    plain_target = 1.2 if DEVICE.type == "cuda" and backward and large else 1
    _row(
        compare,
        "Operators, forward + backward" if backward else "Operators, forward",
        variant,
        (batch if large else 1, 20, rows, channels),
        real=real,
        backward=backward,
        compiled=True,
        target=2 if main else plain_target if variant == "distribute" else 1.5,
        in_mean=main,
        headline=main and f"{variant}, {'RefCOCO lengths' if real else '20 words'}",
    )


@pytest.mark.parametrize("real", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_other_precision(compare, variant, real):
    batch, rows, channels = PAPER_SHAPES[variant]
    shape = (batch, 20, rows, channels)
    _row(compare, "Operators, forward + backward", variant, shape, real=real, dtype=OTHER_DTYPE, target=1)


@pytest.mark.parametrize("shape", OTHER_SHAPES, ids=str)
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", [MAIN_DTYPE, OTHER_DTYPE], ids=measure.dtype_name)
def test_other_shapes(compare, dtype, variant, shape):
    _row(compare, "Other shapes, forward + backward", variant, shape, dtype=dtype, target=1)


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
