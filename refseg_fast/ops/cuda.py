"""The CUDA kernels as a backend."""

from refseg_fast.ops.backend import NativeBackend


class CudaBackend(NativeBackend):
    name = "cuda"
    device_type = "cuda"
