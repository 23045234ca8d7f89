"""Where, and in what precision, a model runs."""

import os
from datetime import timedelta
from pathlib import Path

import torch

# Imported after a process group has started, as torch would, it keeps the group in its default arguments. The
# group's threads then outlive it, and one that wakes while Python exits aborts the process.
import torch.distributed.nn

from refseg_fast.errors import InputError

PCI_DEVICES = Path("/sys/bus/pci/devices")
DRIVER_FILES = (Path("/dev/nvidiactl"), Path("/usr/lib/wsl/lib/nvidia-smi"))

# One process may prepare data and download for hours while the others wait. A launcher ends them if it dies.
WAIT_FOR_OTHERS = timedelta(days=1)

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def pick_device(name: str | torch.device = "auto", *, insist_on_gpu: bool = False) -> torch.device:
    """With `insist_on_gpu`, "auto" refuses to take the CPU beside an NVIDIA GPU that does not work."""
    if name == "auto":
        problem = _cuda_problem(torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
        if problem and insist_on_gpu and _has_nvidia_gpu():
            raise InputError(
                f"this machine has an NVIDIA GPU, but {problem}. To train without it, pass --device cpu"
            )
        return torch.device("cpu" if problem else "cuda")
    try:
        device = torch.device(name)
    except RuntimeError:
        device = torch.device("meta")
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"unknown device {str(name)!r}: choose auto, cpu, cuda or cuda:N")
    if device.type == "cuda" and (problem := _cuda_problem(device)):
        raise InputError(f"device {device} cannot be used: {problem}. Choose another, such as cpu")
    return device


def _cuda_problem(device: torch.device) -> str | None:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA (install a CUDA build)"
    try:
        # A computation, as a GPU that torch lists may still be one that it has no code for.
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError) as error:
        return f"torch {torch.__version__} says: {str(error).strip().splitlines()[0].split('. ')[0]}"
    return None


def _has_nvidia_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    # A card without its driver shows on the bus alone.
    return any(path.exists() for path in DRIVER_FILES) or any(
        (card / "vendor").read_text().strip() == "0x10de" and (card / "class").read_text().startswith("0x03")
        for card in PCI_DEVICES.glob("*")
    )


def checked_precision(name: str) -> str:
    if name not in ("auto", *DTYPES):
        raise InputError(f"unknown precision {name!r}: choose from auto, {', '.join(DTYPES)}")
    return name


def fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    return "bfloat16" if torch.cpu.get_capabilities().get("avx512_bf16") else "float32"


def autocast(device: torch.device, precision: str) -> torch.autocast:
    half = precision != "float32"
    return torch.autocast(device.type, DTYPES[precision] if half else None, enabled=half)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu ({torch.get_num_threads()} threads)"


def default_workers(device: torch.device) -> int:
    """Loading processes. Beside a model on a few CPU cores they would only take its time."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores //= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(0, min(12, cores - 1)) if device.type == "cuda" else cores // 8
