"""Calls the named backend's kernels at the papers' widths, for compute-sanitizer to watch."""

import sys

import torch

from refseg_fast.ops.cases import make_case, variants
from refseg_fast.ops.registry import BACKENDS


def main(backend):
    for variant, operator in variants(backend).items():
        # Enough samples for a block to take several tiles, and few enough pixels for the sanitizer's pace.
        batch, rows = (3, 16) if variant in ("query_attention", "propagate") else (12, 300)
        word_mask = torch.arange(20) < torch.linspace(1, 20, batch)[:, None]
        sizes = {"batch": batch, "words": 20, "rows": rows, "channels": operator.typical_shape.channels}
        case = make_case(
            variant, **sizes, word_mask=word_mask, dtype=torch.bfloat16, device=BACKENDS[backend].device()
        )
        assert all(result.isfinite().all() for result in case.run(backend, case.random_grads()))
        print(f"{variant}: done", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
