"""The Triton kernels as a backend."""

from refseg_fast.ops.backend import Backend


class TritonBackend(Backend):
    name = "triton"
    device_type = "cuda"
    unusable = "this version has no Triton kernels"
